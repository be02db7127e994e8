// A colouring gives each row a shade: a place in its palette, whose first colour is for missing values.

const MISSING = "#c9cdd4";
const LEGEND_ENTRIES = 200;
const byName = new Intl.Collator("en", { numeric: true }).compare;
const dot = (colour) => element("i", { className: "dot", style: `background: ${colour}` });

function scaleOf(low, high) {
  const steps = data.ramp.length;
  const step = (value) => Math.min(Math.max(Math.floor(((value - low) / (high - low || 1)) * steps), 0), steps - 1);
  return { low, high, palette: [MISSING, ...data.ramp], shade: (value) => (Number.isNaN(value) ? 0 : 1 + step(value)) };
}

// A few outliers should not take all the colours.
function scaleFor(values) {
  const sorted = Float64Array.from(values).filter(Number.isFinite).sort();
  const spare = Math.floor(sorted.length / 100);
  return scaleOf(sorted[spare] ?? 0, sorted.at(-1 - spare) ?? 0);
}

function colouringBy(column) {
  if (column.levels && !column.numeric) return byCategory(column);
  const ofCode = column.levels?.map((text) => (text ? Number(text) : NaN));
  const value = (code) => (ofCode ? ofCode[code] : column.low + (code / 255) * (column.high - column.low));
  const values = Float64Array.from(column.codes, value);
  const scale = ofCode ? scaleFor(values) : scaleOf(column.low, column.high);
  return { column, values, scale, palette: scale.palette, shades: Uint8Array.from(values, scale.shade) };
}

// Controls are grey. Beyond the palette, colours repeat.
function byCategory(column) {
  const counts = new Uint32Array(column.levels.length);
  for (const code of column.codes) counts[code]++;
  const isControl = (code) =>
    data.controls.some(([name, value]) => name === column.name && value === column.levels[code].toLowerCase());
  const order = [...counts.keys()];
  if (order.length <= 5000) order.sort((a, b) => byName(column.levels[a], column.levels[b]));
  const ofCode = new Uint8Array(order.length);
  let used = 0;
  for (const code of order)
    ofCode[code] = !column.levels[code] ? 0 : isControl(code) ? 1 : 2 + (used++ % data.palette.length);
  const shades = Uint8Array.from(column.codes, (code) => ofCode[code]);
  return { column, counts, order, ofCode, shades, palette: [MISSING, "#8b929e", ...data.palette] };
}

function scaleBar({ low, high }) {
  const ramp = element("i", { style: `background: linear-gradient(to right, ${data.ramp})` });
  return element("div", { className: "scale" }, short(low), ramp, short(high));
}

function drawLegend() {
  const { column, scale, counts, order, ofCode, palette } = state.colouring;
  $("search").hidden = !order || order.length <= 20;
  if (scale) return $("legend").replaceChildren(scaleBar(scale));
  const typed = $("search").value.toLowerCase();
  const found = order.filter((code) => column.levels[code].toLowerCase().includes(typed));
  const selected = new Uint32Array(order.length);
  for (const row of state.selection) selected[column.codes[row]]++;
  const count = (code) => (state.selection.length ? `${whole(selected[code])} of ` : "") + whole(counts[code]);
  const entry = (code) => {
    const title = column.levels[code] || "(empty)";
    const onclick = (event) =>
      select(
        everyRow.filter((row) => column.codes[row] === code),
        event,
      );
    const parts = [dot(palette[ofCode[code]]), element("span", { className: "cut" }, title)];
    return element("button", { title, onclick }, ...parts, element("small", {}, count(code)));
  };
  const more = found.length > LEGEND_ENTRIES ? `and ${whole(found.length - LEGEND_ENTRIES)} more. ` : "";
  const hint = element("p", { className: "quiet" }, `${more}Click to select, with Shift to add.`);
  $("legend").replaceChildren(...found.slice(0, LEGEND_ENTRIES).map(entry), hint);
}
