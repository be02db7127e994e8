// The picked point and the selection beside the map, and the tables below it.

const GALLERY_SIZE = 20;
const MOST_TREATMENTS = 500;

function neighboursOf(row) {
  const { rows, percent } = data.neighbours[$("scope").value];
  const each = rows.length / data.count;
  const found = Array.from({ length: each }, (_, n) => ({
    row: rows[row * each + n],
    percent: percent[row * each + n],
  }));
  return found.filter(({ row }) => row >= 0);
}

function glance(row) {
  const columns = new Set([state.colouring.column, ...named(data.treatment), ...named(data.whereabouts)]);
  return [
    portrait(row),
    element(
      "dl",
      {},
      ...describe(
        [...columns].filter(({ levels }) => levels),
        row,
      ),
    ),
  ];
}

function tile(row, note) {
  const { column, values, palette, shades } = state.colouring;
  const text = values ? short(values[row]) : cell(column, row);
  const lines = [
    element("div", { className: "cut" }, dot(palette[shades[row]]), text),
    element("div", { className: "quiet" }, note),
  ];
  const events = {
    onclick: () => pick(row),
    onmouseenter: (event) => showTip(event, ...glance(row)),
    onmouseleave: hideTip,
  };
  return element("button", events, overlay(row), ...lines);
}

function drawPanel() {
  const { picked, selection } = state;
  hideTip();
  $("point").hidden = picked === null;
  $("hint").hidden = picked !== null || (selection.length > 0 && data.pictures !== null);
  const shown =
    picked === null ? (selection.length ? selection : everyRow).filter(isPictured).slice(0, GALLERY_SIZE) : [];
  const heading = element("h3", {}, selection.length ? "Some of the selection" : "Some at random");
  const tiles = element("div", { className: "tiles" }, ...shown.map((row) => tile(row, "")));
  $("gallery").replaceChildren(...(shown.length ? [heading, tiles] : []));
  if (picked === null) return;
  $("portrait").replaceChildren(portrait(picked));
  $("neighbours").replaceChildren(
    ...neighboursOf(picked).map(({ row, percent }) => tile(row, `cosine ${(percent / 100).toFixed(2)}`)),
  );
  $("cells").replaceChildren(...describe(data.columns, picked));
}

function meter(text, share, chance) {
  const parts = [element("i", { style: `width: ${100 * share}%` }), element("b", { style: `left: ${100 * chance}%` })];
  return element(
    "span",
    {},
    text,
    element("span", { className: "meter", title: `By chance: ${short(chance, 2)}` }, ...parts),
  );
}

// Each row is a list of its properties, then its cells.
function table(headings, rows) {
  const line = ([properties, ...cells]) =>
    element("tr", properties, ...cells.map((item) => element("td", { className: "cut" }, item)));
  const head = element("thead", {}, element("tr", {}, ...headings.map((text) => element("th", {}, text))));
  return element("div", { className: "rows" }, element("table", {}, head, element("tbody", {}, ...rows.map(line))));
}

function reveal(id, ...children) {
  $(id).append(...children);
  $(id).hidden = document.querySelector(`nav [href='#${id}']`).hidden = false;
}

function drawRanking({ rows, against, rate }) {
  const columns = named(data.treatment);
  const treated = (name) => everyRow.filter((row) => columns.map((column) => cell(column, row)).join(" / ") === name);
  const line = (entry) => [
    { className: entry.significant ? "significant" : "", onclick: (event) => select(treated(entry.treatment), event) },
    entry.treatment,
    entry.wells,
    meter(entry.map.toFixed(2), entry.map, entry.chance),
    ...[entry.p, entry.smallest_p, entry.q].map((p) => short(p, 2)),
    entry.across_plates_map?.toFixed(2) ?? "",
  ];
  const save = () => saveCsv("treatments.csv", [Object.keys(rows[0]), ...rows.map(Object.values)]);
  const hits = rows.filter((entry) => entry.significant).length;
  const text = `How well replicates find each other among the ${against}; the tick is chance. ${whole(hits)} of
    ${whole(rows.length)} are significant at q ≤ ${rate}, in bold. Click one to select it.`;
  const headings = ["", "wells", "mAP", "p", "smallest p", "q", "across plates"];
  const all = element("p", {}, element("button", { onclick: save }, `Save all ${whole(rows.length)} as CSV`));
  reveal(
    "ranking",
    element("p", { className: "quiet" }, text),
    table(headings, rows.slice(0, MOST_TREATMENTS).map(line)),
    all,
  );
}

function drawShares(shares) {
  const percent = (share, chance) => meter(`${(100 * share).toFixed(0)}%`, share, chance);
  const beside = shares[0].name === "treatment";
  const beyond = ({ name, beyond, beyond_by_chance }) => {
    if (name === "treatment") return "";
    return beyond === null ? "cannot be told apart" : percent(beyond, beyond_by_chance);
  };
  const title = ({ name }) => (name === "treatment" ? named(data.treatment).map(plain).join(" / ") : name);
  const line = (share) => [
    {},
    title(share),
    percent(share.alone, share.alone_by_chance),
    ...(beside ? [beyond(share)] : []),
  ];
  const text = `The share of the variance between ${data.plates ? "wells" : data.noun} that each explains. Any grouping
    explains some: the tick is what chance gives on average.`;
  const headings = ["", "alone", ...(beside ? [`added to ${title(shares[0])}`] : [])];
  reveal("shares", element("p", { className: "quiet" }, text), table(headings, shares.map(line)));
}
