// A sample's channels, cut from the grey sheets of thumbnails.py, and their overlay in colours.

const TINTS_BY_NAME = [
  [/dna|dapi|hoechst|nucle/i, [40, 90, 255]],
  [/^(r|red|b0?4)$/i, [255, 0, 0]],
  [/^(g|green|b0?3)$/i, [0, 255, 0]],
  [/^(b|blue|b0?2)$/i, [0, 0, 255]],
];
const TINTS = [
  [0, 220, 60],
  [255, 40, 40],
  [255, 170, 0],
  [230, 0, 230],
  [0, 210, 230],
  [40, 90, 255],
  [200, 200, 200],
];
const KEPT_SHEETS = 64;

const sheets = document.querySelectorAll("script[type='image/webp']");
const decoded = new Map();
const channels = (data.pictures?.channels ?? []).map((name) => ({
  name,
  tint: TINTS_BY_NAME.find(([form]) => form.test(name))?.[1],
}));
channels.filter(({ tint }) => !tint).forEach((channel, place) => (channel.tint = TINTS[place % TINTS.length]));
channels.forEach((channel, place) => (channel.on = place < 5));
if (channels.length === 1) channels[0].tint = [255, 255, 255];

const isPictured = (row) => data.pictures?.places[row] >= 0;

function sheetAt(number) {
  if (!decoded.has(number)) {
    if (decoded.size >= KEPT_SHEETS) decoded.delete(decoded.keys().next().value);
    decoded.set(number, createImageBitmap(new Blob([bytesOf(sheets[number].textContent)], { type: "image/webp" })));
  }
  return decoded.get(number);
}

// `layers` are places among the channels, each with its colour.
function picture(row, layers) {
  if (!isPictured(row)) return data.pictures ? element("div", { className: "absent" }, "no picture") : "";
  const { side, places, perSheet } = data.pictures;
  const canvas = element("canvas", { className: "picture", width: side, height: side });
  const pen = canvas.getContext("2d", { willReadFrequently: true });
  // Stains overlap, so at full strength their sum would be white.
  const brightest = Math.max(...[0, 1, 2].map((part) => layers.reduce((sum, [, tint]) => sum + tint[part], 0)));
  const gain = Math.min(1, 400 / brightest) / 255;
  sheetAt(Math.floor(places[row] / perSheet)).then((sheet) => {
    const sum = new ImageData(side, side);
    for (const [place, tint] of layers) {
      pen.drawImage(sheet, -place * side, -(places[row] % perSheet) * side);
      const grey = pen.getImageData(0, 0, side, side).data;
      for (let at = 0; at < grey.length; at++) sum.data[at] += at % 4 === 3 ? 255 : grey[at] * tint[at % 4] * gain;
    }
    pen.putImageData(sum, 0, 0);
  });
  return canvas;
}

const overlay = (row) =>
  picture(
    row,
    channels.flatMap(({ on, tint }, place) => (on ? [[place, tint]] : [])),
  );

function portrait(row) {
  if (!isPictured(row)) return "";
  const alone = ({ name }, place) =>
    element("div", {}, picture(row, [[place, [255, 255, 255]]]), element("div", { className: "cut quiet" }, name));
  return element("div", { className: "portrait" }, overlay(row), element("div", {}, ...channels.map(alone)));
}

function drawChannels() {
  const chip = (channel) => {
    const onclick = () => {
      channel.on = !channel.on;
      drawChannels();
      drawPanel();
    };
    const properties = { onclick, ariaPressed: channel.on, title: "Show or hide in the overlay" };
    return element(
      "button",
      properties,
      dot(`rgb(${channel.tint})`),
      element("span", { className: "cut" }, channel.name),
    );
  };
  $("channels").replaceChildren(...channels.map(chip));
}
