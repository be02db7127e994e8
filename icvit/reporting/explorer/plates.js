// Each plate as a heat map of its wells.

const PLATE_FORMATS = [
  [2, 3],
  [3, 4],
  [4, 6],
  [6, 8],
  [8, 12],
  [16, 24],
  [32, 48],
];
const PLATE_WIDTH = 408;
const PLATE_MARGIN = 18;
const AS_THE_MAP = "the map's colours";
const rowName = (row) => (row < 26 ? "" : "A") + String.fromCharCode(65 + (row % 26));

const wells = Array.from(data.plates?.plate ?? [], (plate, number) => {
  return { number, plate, row: data.plates.row[number], column: data.plates.column[number], rows: [] };
});
data.plates?.wellOf.forEach((well, row) => wells[well].rows.push(row));

// For each well its colour and its text: a measure of its own, or the mean or the commonest of the map's values.
function wellShading() {
  const { column, values, palette, ofCode } = state.colouring;
  const own = data.plates.measures[$("measure").value];
  if (own || values) {
    const mean = (some) => some.reduce((sum, value) => sum + value, 0) / some.length;
    const each = own ?? wells.map(({ rows }) => mean(rows.map((row) => values[row]).filter(Number.isFinite)));
    const scale = scaleFor(each);
    const title = own ? $("measure").value : `mean ${plain(column)}`;
    return { title, scale, of: ({ number }) => [scale.palette[scale.shade(each[number])], short(each[number], 4)] };
  }
  const commonest = ({ rows }) =>
    [...Map.groupBy(rows, (row) => column.codes[row])].reduce((a, b) => (b[1].length > a[1].length ? b : a))[0];
  const codes = wells.map(commonest);
  return { title: plain(column), of: ({ number }) => [palette[ofCode[codes[number]]], column.levels[codes[number]]] };
}

function plateFigure(name, own, [height, width], shading, chosen) {
  const step = PLATE_WIDTH / width;
  const [wide, high] = [width, height].map((count) => PLATE_MARGIN + count * step);
  const canvas = element("canvas", {
    width: wide * devicePixelRatio,
    height: high * devicePixelRatio,
    style: `width: ${wide}px`,
  });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: "10px system-ui", textAlign: "center", textBaseline: "middle", fillStyle: "#5b6472" });
  const [middle, every] = [(place) => PLATE_MARGIN + (place + 0.5) * step, Math.ceil(14 / step)];
  for (let column = 0; column < width; column += every) pen.fillText(column + 1, middle(column), PLATE_MARGIN / 2);
  for (let row = 0; row < height; row += every) pen.fillText(rowName(row), PLATE_MARGIN / 2, middle(row));
  const at = new Map(own.map((well) => [well.row * width + well.column, well]));
  for (let place = 0; place < height * width; place++) {
    const well = at.get(place);
    pen.fillStyle = well ? shading.of(well)[0] : "#f1f3f5";
    pen.globalAlpha = well && chosen.size && !chosen.has(well.number) ? 0.25 : 1;
    pen.fillRect(
      PLATE_MARGIN + (place % width) * step,
      PLATE_MARGIN + Math.floor(place / width) * step,
      step - 1,
      step - 1,
    );
  }
  const under = (event) => {
    const [column, row] = [event.offsetX, event.offsetY].map((pixel) =>
      Math.floor(((pixel * wide) / canvas.clientWidth - PLATE_MARGIN) / step),
    );
    return column >= 0 && column < width ? at.get(row * width + column) : undefined;
  };
  canvas.onmousemove = (event) => (under(event) ? showTip(event, ...aboutWell(under(event), shading)) : hideTip());
  canvas.onmouseleave = hideTip;
  canvas.onclick = (event) => select(under(event)?.rows ?? [], event);
  return element("figure", {}, element("figcaption", { className: "cut" }, name), canvas);
}

function aboutWell(well, shading) {
  const row = well.rows.find(isPictured) ?? well.rows[0];
  const shown = [element("dt", {}, shading.title), element("dd", {}, shading.of(well)[1])];
  const columns = named([...data.treatment, ...data.whereabouts]).filter((column) => plain(column) !== shading.title);
  return [portrait(row), element("dl", {}, ...describe(columns, row), ...shown)];
}

function drawPlates() {
  if (!data.plates) return;
  const format = PLATE_FORMATS.find(([height, width]) =>
    wells.every(({ row, column }) => row < height && column < width),
  );
  const chosen = new Set(state.selection.map((row) => data.plates.wellOf[row]));
  const [shading, byPlate] = [wellShading(), Map.groupBy(wells, (well) => well.plate)];
  $("plate-scale").replaceChildren(shading.scale ? scaleBar(shading.scale) : "");
  $("grids").replaceChildren(
    ...data.plates.names.map((name, plate) => plateFigure(name, byPlate.get(plate), format, shading, chosen)),
  );
}
