// What the controls do, and the first drawing.

function pick(row) {
  state.picked = row;
  drawPanel();
  drawMap();
}

function select(rows, event) {
  state.selection = event?.shiftKey ? [...new Set([...state.selection, ...rows])] : rows;
  state.picked = null;
  state.selections++;
  $("selected").textContent = state.selection.length ? `${whole(state.selection.length)} selected` : "";
  $("save").disabled = $("clear").disabled = !state.selection.length;
  drawAll();
}

function recolour() {
  state.colouring = colouringBy(colourable[$("colour").value]);
  $("search").value = "";
  return drawAll();
}

function drawAll() {
  drawLegend();
  drawPanel();
  drawPlates();
  return drawMap();
}

function saveSelection() {
  const { x, y } = coordinates();
  const rows = state.selection.toSorted((a, b) => data.rows[a] - data.rows[b]);
  const line = (row) => [
    ...data.columns.map((column) => cell(column, row)),
    data.rows[row],
    short(x[row], 5),
    short(y[row], 5),
  ];
  saveCsv("selection.csv", [
    [...data.columns.map(({ name }) => name), "table_row", "map_x", "map_y"],
    ...rows.map(line),
  ]);
}

function makeSwitch(id, names, choose) {
  const buttons = names.map((name, place) => element("button", { ariaPressed: place === 0 }, name));
  for (const button of buttons) {
    button.onclick = () => {
      for (const other of buttons) other.ariaPressed = other === button;
      choose(button.textContent);
    };
  }
  $(id).append(...buttons);
}

const groups = {
  Columns: data.columns.filter(({ levels }) => levels.length > 1),
  Components: data.components,
  Features: data.features,
};
const colourable = Object.values(groups).flat();
for (const [label, columns] of Object.entries(groups).filter(([, columns]) => columns.length)) {
  $("colour").append(
    element("optgroup", { label }, ...columns.map((column) => new Option(plain(column), colourable.indexOf(column)))),
  );
}
const first = [...named([...data.treatment, ...data.whereabouts.slice(0, 1)]), data.components[0]];
$("colour").value = first.map((column) => colourable.indexOf(column)).find((place) => place >= 0);
$("scope").append(...Object.keys(data.neighbours).map((name) => new Option(name)));
$("summary").textContent = data.summary;
$("notes").append(...data.notes.map((note) => element("p", {}, note)));
makeSwitch("layouts", Object.keys(data.maps), (name) => {
  state.layout = name;
  drawMap();
});
makeSwitch("tools", ["Pan", "Lasso"], (name) => Plotly.relayout(plot, { dragmode: name.toLowerCase() }));
$("colour").onchange = recolour;
$("search").oninput = drawLegend;
$("scope").onchange = () => pick(state.picked);
$("measure").onchange = drawPlates;
$("brightness").oninput = () => document.body.style.setProperty("--brightness", $("brightness").value);
$("reset").onclick = () => Plotly.relayout(plot, wholeView());
$("clear").onclick = () => select([]);
$("save").onclick = saveSelection;
addEventListener("keydown", (event) => event.key === "Escape" && select([]));

if (data.ranking) drawRanking(data.ranking);
if (data.shares.length) drawShares(data.shares);
if (data.plates) {
  $("measure").append(...[...Object.keys(data.plates.measures), AS_THE_MAP].map((name) => new Option(name)));
  reveal("plates");
}
$("dimmer").hidden = !data.pictures;
$("brightness").oninput();
drawChannels();
await recolour();
listenToMap();
document.body.dataset.ready = "true";
