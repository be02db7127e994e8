// A large cloud of points, painted as one picture under the plot. That takes milliseconds on any machine, where WebGL
// takes seconds a frame without a GPU, as on a remote desktop.

const FAINT = "#e2e5ea"; // what is not selected
const pointSize = (count) => Math.min(Math.max(70 / count ** 0.3, 2.6), 11);

// For each pixel that a point covers: its offset in a picture of that width, and by how much.
function stampOf(radius, width) {
  const [reach, offsets, covers] = [Math.ceil(radius), [], []];
  for (let dy = -reach; dy <= reach; dy++) {
    for (let dx = -reach; dx <= reach; dx++) {
      const cover = Math.min(radius + 0.5 - Math.hypot(dx, dy), 0.85);
      if (cover < 0.15) continue;
      offsets.push(4 * (dy * width + dx));
      covers.push(Math.round(256 * cover));
    }
  }
  return { reach, offsets: Int32Array.from(offsets), covers: Int32Array.from(covers) };
}

// `x` and `y` give a row's place in the canvas.
function paintCloud(canvas, { x, y }) {
  const [wide, high, ratio] = [canvas.clientWidth, canvas.clientHeight, Math.min(devicePixelRatio, 2)];
  const [width, height] = [wide, high].map((size) => Math.max(Math.round(size * ratio), 1));
  const inView = (row) => x(row) >= 0 && x(row) < wide && y(row) >= 0 && y(row) < high;
  const seen = everyRow.filter(inView);
  const { reach, offsets, covers } = stampOf((pointSize(seen.length) * ratio) / 2, width);
  const pixels = new Uint8Array(4 * width * height).fill(255);
  const paint = (rows, palette, shades) => {
    const tints = palette.map((colour) => Number.parseInt(colour.slice(1), 16));
    for (const row of rows) {
      const left = Math.round(x(row) * ratio);
      const top = Math.round(y(row) * ratio);
      if (left < reach || top < reach || left >= width - reach || top >= height - reach) continue;
      const tint = tints[shades ? shades[row] : 0];
      for (let n = 0; n < offsets.length; n++) {
        const at = 4 * (top * width + left) + offsets[n];
        pixels[at] += (((tint >> 16) - pixels[at]) * covers[n]) >> 8;
        pixels[at + 1] += ((((tint >> 8) & 255) - pixels[at + 1]) * covers[n]) >> 8;
        pixels[at + 2] += (((tint & 255) - pixels[at + 2]) * covers[n]) >> 8;
      }
    }
  };
  if (state.selection.length) paint(seen, [FAINT]);
  paint(state.selection.length ? state.selection : seen, state.colouring.palette, state.colouring.shades);
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), width), 0, 0);
}
