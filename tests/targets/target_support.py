"""Small sets with label rasters and with numbers."""

import numpy as np
import tifffile
from scipy.ndimage import gaussian_filter
from support import BASICS, MODEL

import icvit

TRAINING = [*MODEL, *BASICS, "model.depth=1", "optimizer.lr=0.01", "eval_every=1000", "log_every=1000"]
BANDS, VALUES = ["red", "nir", "swir"], np.array([3, 7, 20])
SPECTRA = np.array([[400, 900, 1400], [1500, 500, 1000], [700, 1300, 300]])  # (band, class): any band tells the class
SPLITS = ("train", "train", "train", "val", "test")


def field(seed, shape):
    """An image (3, H, W), and its labels: winding regions, with edges anywhere within a patch."""
    rng = np.random.default_rng(seed)
    classes = gaussian_filter(rng.normal(size=(3, *shape)), (0, 2, 2)).argmax(axis=0)
    return (SPECTRA[:, classes] + rng.normal(0, 30, (3, *shape))).astype(np.uint16), VALUES[classes].astype(np.uint8)


def pack_fields(folder, count=15, **options):
    """Images below and above the model's window. 0 marks a border of unlabelled pixels, and all of the first image."""
    raw, lines = folder.with_name(f"{folder.name}-raw"), ["path,split,mask"]
    raw.mkdir()
    for number in range(count):
        image, labels = field(number, [(40, 27), (11, 14), (16, 33)][number % 3])
        labels[: 2 if number else None] = 0
        np.save(raw / f"{number}.npy", image)
        tifffile.imwrite(raw / f"{number}.tif", labels)
        lines.append(f"{number}.npy,{SPLITS[number % 5]},{number}.tif")
    (raw / "list.csv").write_text("\n".join(lines))
    return icvit.shards(
        raw / "list.csv", folder, channels=BANDS, axes="CYX", target="mask", ignore=0, workers=1, **options
    )


def disc(radius, side, rng):
    y, x = np.mgrid[:side, :side] - (side - 1) / 2
    inside = y**2 + x**2 <= radius**2
    return (rng.normal(100, 3, (2, side, side)) + 100 * inside).astype(np.uint16), int(inside.sum())


def discs(folder, count=100):
    """A disc's area, in images of two sizes: resizing each to the model's input would hide it."""
    rng, raw, lines = (
        np.random.default_rng(0),
        folder.with_name(f"{folder.name}-raw"),
        ["path,split,area,longitude,note"],
    )
    raw.mkdir()
    for number in range(count):
        side = (16, 32)[number % 2]
        image, area = disc(rng.uniform(0.15, 0.45) * side, side, rng)
        np.save(raw / f"{number}.npy", image)
        lines.append(f"{number}.npy,{SPLITS[number % 5]},{5000 + area},-3.5,=1+1")
    (raw / "list.csv").write_text("\n".join(lines))
    return icvit.shards(raw / "list.csv", folder, channels=["a", "b"], axes="CYX", target="area", workers=1)
