// The page's content, and ways to show it. Text from the table is only ever set as text: Plotly would read markup in it.

const $ = (id) => document.getElementById(id);
const whole = (count) => count.toLocaleString("en");
const short = (number, digits = 3) => String(Number(number.toPrecision(digits)));
const plain = (column) => column.name.replace(/^Metadata_/, "");
const bytesOf = (base64) => Uint8Array.fromBase64?.(base64) ?? Uint8Array.from(atob(base64), (c) => c.charCodeAt(0));

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The reverse of _packed in page.py.
async function unpack(base64) {
  const stream = new Blob([bytesOf(base64)]).stream().pipeThrough(new DecompressionStream("gzip"));
  const buffer = await new Response(stream).arrayBuffer();
  const length = new DataView(buffer).getUint32(0, true);
  const kinds = { u1: Uint8Array, u2: Uint16Array, i4: Int32Array, f4: Float32Array };
  const arrayAt = ([kind, offset, size]) => new kinds[kind](buffer, 4 + length + offset, size);
  const text = new TextDecoder().decode(new Uint8Array(buffer, 4, length));
  return JSON.parse(text, (_, value) => (value?.$array ? arrayAt(value.$array) : value));
}

const data = await unpack($("content").textContent);
const everyRow = Array.from({ length: data.count }, (_, row) => row);
const state = { layout: Object.keys(data.maps)[0], colouring: null, picked: null, selection: [], selections: 0 };
const cell = (column, row) => column.levels[column.codes[row]];
const named = (names) => names.map((name) => data.columns.find((column) => column.name === name));

function describe(columns, row) {
  const filled = columns.filter((column) => cell(column, row));
  return filled.flatMap((column) => [
    element("dt", { className: "cut" }, plain(column)),
    element("dd", {}, cell(column, row)),
  ]);
}

function showTip(event, ...children) {
  const tip = $("tip");
  tip.replaceChildren(...children);
  tip.hidden = false;
  const beside = (at, size, room) => Math.max(at + size + 24 > room ? at - size - 16 : at + 16, 0);
  tip.style.left = `${beside(event.clientX, tip.offsetWidth, innerWidth)}px`;
  tip.style.top = `${beside(event.clientY, tip.offsetHeight, innerHeight)}px`;
}

const hideTip = () => ($("tip").hidden = true);

function saveCsv(name, rows) {
  // A spreadsheet would run text such as =1+1.
  const guarded = (text) => (/^\s*[=+\-@]/.test(text) && !Number.isFinite(Number(text)) ? `'${text}` : text);
  const quoted = (value) => `"${guarded(String(value ?? "")).replaceAll('"', '""')}"`;
  const lines = rows.map((row) => `${row.map(quoted).join(",")}\n`);
  const href = URL.createObjectURL(new Blob(["\ufeff", lines.join("")], { type: "text/csv" }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
