// The scatter plot. Rows come shuffled, so that no plate or treatment is drawn over the others.

const SNAP_PIXELS = 6;
const MOST_SVG_POINTS = 2000; // so few need no WebGL, which remote desktops often lack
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

// Data to pixels. While the map is dragged, only the event knows its range.
function projection(dragged = {}) {
  const along = (axis, size, flip) => {
    const [low, high] = [0, 1].map((end) => dragged[`${axis}axis.range[${end}]`] ?? plot.layout[`${axis}axis`].range[end]);
    const values = coordinates()[axis];
    return (row) => (size * (flip ? high - values[row] : values[row] - low)) / (high - low);
  };
  return { x: along("x", plot.clientWidth, false), y: along("y", plot.clientHeight, true) };
}

function markerColours() {
  const { palette, shades } = state.colouring;
  const colorscale = palette.map((colour, place) => [place / (palette.length - 1), colour]);
  return { color: shades, colorscale, cmin: 0, cmax: palette.length - 1 };
}

async function drawMap() {
  const size = Math.min(Math.max(Math.round(70 / data.count ** 0.3), 3), 11);
  const points = {
    ...coordinates(),
    type: data.count > MOST_SVG_POINTS ? "scattergl" : "scatter",
    mode: "markers",
    hoverinfo: "none",
    marker: { ...markerColours(), size, opacity: 0.85 },
    selectedpoints: state.selection.length ? state.selection : null,
    unselected: { marker: { color: MISSING, opacity: 0.35 } },
  };
  const view = wholeView();
  const axis = (name) => ({ visible: false, range: view[`${name}.range`] });
  const layout = {
    xaxis: axis("xaxis"),
    yaxis: axis("yaxis"),
    margin: { l: 0, r: 0, t: 0, b: 0 },
    hovermode: "closest",
    dragmode: plot.layout?.dragmode ?? "pan",
    uirevision: state.layout, // keeps the zoom until the map is another
    selectionrevision: state.selections, // forgets the last lasso
    selections: [],
  };
  const options = { scrollZoom: true, displayModeBar: false, responsive: true, doubleClick: false, showTips: false };
  await Plotly.react(plot, [points], layout, options);
  drawMarks();
}

// The picked point and its neighbours are drawn on top, which spares Plotly from drawing all points again.
function drawMarks(dragged) {
  const { x, y } = projection(dragged);
  const from = state.picked;
  const ring = (row, r, width) => `<circle cx="${x(row)}" cy="${y(row)}" r="${r}" stroke-width="${width}"/>`;
  const link = ({ row }) => `<path d="M${x(from)} ${y(from)}L${x(row)} ${y(row)}" opacity=".45"/>${ring(row, 6, 1.3)}`;
  $("marks").innerHTML = from === null ? "" : neighboursOf(from).map(link).join("") + ring(from, 9, 2.5);
}

// Where only a sample has pictures, one of those close by is what the user wants to see.
function meant(row) {
  if (!data.pictures || isPictured(row)) return row;
  const { x, y } = projection();
  let [best, least] = [row, SNAP_PIXELS ** 2];
  for (let other = 0; other < data.count; other++) {
    const distance = (x(other) - x(row)) ** 2 + (y(other) - y(row)) ** 2;
    if (distance < least && isPictured(other)) [best, least] = [other, distance];
  }
  return best;
}

function listenToMap() {
  plot.on("plotly_hover", ({ points, event }) => showTip(event, ...glance(meant(points[0].pointIndex))));
  plot.on("plotly_unhover", hideTip);
  plot.on("plotly_click", ({ points }) => pick(meant(points[0].pointIndex)));
  plot.on("plotly_selected", (found) => found?.selections?.length && select(found.points.map((point) => point.pointIndex)));
  plot.on("plotly_relayouting", drawMarks);
  plot.on("plotly_afterplot", () => drawMarks());
}
