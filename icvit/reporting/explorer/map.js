// The scatter plot. Rows come shuffled, so that no plate or treatment is drawn over the others.

const REACH_PIXELS = 10;
const isCloud = data.count > 1000; // Plotly draws so many points itself
const plot = $("map");
const coordinates = () => data.maps[state.layout];

function wholeView() {
  const range = (values) => {
    const [low, high] = [Math.min, Math.max].map((end) => values.reduce((a, b) => end(a, b)));
    const margin = 0.04 * (high - low) || 1;
    return [low - margin, high + margin];
  };
  return { "xaxis.range": range(coordinates().x), "yaxis.range": range(coordinates().y) };
}

// Rows to pixels. While the map is dragged, only the event knows its range.
function projection(dragged = {}) {
  const range = (axis) => [0, 1].map((end) => dragged[`${axis}.range[${end}]`] ?? plot.layout[axis].range[end]);
  const [[left, right], [bottom, top], { x, y }] = [range("xaxis"), range("yaxis"), coordinates()];
  const [across, down] = [plot.clientWidth / (right - left), plot.clientHeight / (top - bottom)];
  return { x: (row) => (x[row] - left) * across, y: (row) => (top - y[row]) * down };
}

function pointsTrace() {
  const { palette, shades } = state.colouring;
  return {
    ...coordinates(),
    mode: "markers",
    marker: { color: Array.from(shades, (shade) => palette[shade]), size: pointSize(data.count), opacity: 0.85 },
    selectedpoints: state.selection.length ? state.selection : null,
    unselected: { marker: { color: FAINT, opacity: 1 } },
  };
}

// Rings around the picked point and its neighbours, and lines between them.
function pickTraces() {
  const ends = state.picked === null ? [] : neighboursOf(state.picked).map(({ row }) => row);
  const at = (rows) => ({ x: rows.map((row) => coordinates().x[row]), y: rows.map((row) => coordinates().y[row]) });
  const ring = (size, width) => ({ size, color: "#0000", line: { color: "#1d2430", width } });
  return [
    { ...at(ends.flatMap((row) => [state.picked, row])), mode: "lines", line: { color: "#1d243070", width: 1 } },
    { ...at(ends), mode: "markers", marker: ring(12, 1.3) },
    { ...at(state.picked === null ? [] : [state.picked]), mode: "markers", marker: ring(18, 2.5) },
  ];
}

function drawMap() {
  const view = wholeView();
  const axis = (name) => ({ visible: false, range: view[`${name}.range`] });
  const layout = {
    xaxis: axis("xaxis"),
    yaxis: axis("yaxis"),
    margin: { l: 0, r: 0, t: 0, b: 0 },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    showlegend: false,
    hovermode: false,
    dragmode: plot.layout?.dragmode ?? "pan",
    uirevision: state.layout, // keeps the zoom until the map is another
    selectionrevision: state.selections, // forgets the last lasso
    selections: [],
  };
  // The lasso only works on a plot with a point in it.
  const points = isCloud ? { x: [0], y: [0], mode: "markers", opacity: 0 } : pointsTrace();
  const options = { scrollZoom: true, displayModeBar: false, responsive: true, doubleClick: false, showTips: false };
  return Plotly.react(plot, [points, ...pickTraces()], layout, options).then(() => drawCloud());
}

const drawCloud = (dragged) => isCloud && paintCloud($("cloud"), projection(dragged));

// The closest row within reach. Where only a sample has pictures, one of those is what the user wants to see.
function rowUnder(event) {
  const [{ x, y }, box] = [projection(), plot.getBoundingClientRect()];
  const [left, top] = [event.clientX - box.left, event.clientY - box.top];
  let [best, least] = [null, Infinity];
  for (let row = 0; row < data.count; row++) {
    const squared = (x(row) - left) ** 2 + (y(row) - top) ** 2;
    if (squared > REACH_PIXELS ** 2) continue;
    const distance = Math.sqrt(squared) + (isPictured(row) ? 0 : REACH_PIXELS / 2);
    if (distance < least) [best, least] = [row, distance];
  }
  return best;
}

function rowsWithin(lasso) {
  const [outline, pen, { x, y }] = [new Path2D(), new OffscreenCanvas(1, 1).getContext("2d"), coordinates()];
  lasso.x.forEach((left, corner) => outline.lineTo(left, lasso.y[corner]));
  return everyRow.filter((row) => pen.isPointInPath(outline, x[row], y[row]));
}

function listenToMap() {
  plot.onmousemove = (event) => {
    const row = event.buttons ? null : rowUnder(event);
    return row === null ? hideTip() : showTip(event, ...glance(row));
  };
  plot.onmouseleave = hideTip;
  plot.onclick = (event) => pick(rowUnder(event));
  plot.on("plotly_selected", (found) => found?.lassoPoints && select(rowsWithin(found.lassoPoints)));
  plot.on("plotly_relayouting", drawCloud);
  plot.on("plotly_relayout", () => drawCloud());
}
