"""A picture of packed samples, and of one sample's pretraining views."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from icvit.data.augment.views import AugmentConfig, draw_views, render
from icvit.data.scaling import standardize
from icvit.data.shards import Source
from icvit.errors import require
from icvit.files import atomic
from icvit.methods.dino.config import CropConfig

SAMPLES, CHANNELS, VIEWS, SOURCES = 4, 16, 4, 12  # at most, to keep the sheet legible
VIEW_SIZE = 128
MARK = "icvit sheet of"  # a key in the PNG's text
CROPS = {"global": CropConfig.global_area, "local": CropConfig.local_area}
SHOWN_RANGE = (-2.0, 4.0)  # in standard deviations, the same for every cell so that they can be compared

Row = tuple[str, list[tuple[str, np.ndarray]]]  # a caption, then titled (H, W) pictures


def check_replaceable(path: Path, subject: str) -> None:
    """A sheet only takes the place of an earlier one of the same `subject`."""
    if path.exists():
        mark = None
        with suppress(OSError), Image.open(path) as picture:
            mark = picture.info.get(MARK)
        require(
            mark == subject, f"{path} exists and is not a sheet of these images. Choose another --sheet, or delete it."
        )


def draw_contact_sheet(sources: Sequence[Source], path: Path, subject: str) -> None:
    rows = [row for source in sources[:SOURCES] for row in _rows(source, np.random.default_rng(0))]
    columns = max(len(cells) for _, cells in rows)
    figure = Figure(figsize=(1.3 * columns, 1.7 * len(rows)))
    for band, (caption, cells) in zip(figure.subfigures(len(rows), squeeze=False).flat, rows, strict=True):
        band.suptitle(caption[:150], x=0.005, ha="left", fontsize=8, parse_math=False)
        for column, (title, picture) in enumerate(cells):
            axes = band.add_axes(((column + 0.03) / columns, 0.03, 0.94 / columns, 0.72))
            axes.imshow(picture, cmap="gray", vmin=SHOWN_RANGE[0], vmax=SHOWN_RANGE[1])
            axes.set_title(title[:20], fontsize=7, pad=2, parse_math=False)
            axes.set_axis_off()
    with atomic(path) as partial:
        figure.savefig(partial, format="png", dpi=110, metadata={MARK: subject})


def _rows(source: Source, rng: np.random.Generator) -> list[Row]:
    """Some samples with their channels side by side, then views of the plane with the most contrast."""
    table, channels = source.table("train" if source.count("train") else None), source.manifest.channels[:CHANNELS]
    rows: list[Row] = []
    planes: list[tuple[np.ndarray, float, str]] = []
    for sample in table.take(rng.permutation(len(table))[:SAMPLES]).to_pylist():
        image = source.read_valid(sample["shard"], sample["slot"], range(len(channels)))
        step = max(max(image.shape[1:]) // 1024, 1)  # no cell shows more
        image = image[:, ::step, ::step].copy()
        zeros = standardize(image, channels).zeros
        caption = "   ".join(filter(None, (source.name, sample["label"], sample["id"])))
        rows.append((caption, list(zip(source.channel_names, image, strict=False))))
        planes += zip(image, zeros, (f"{channel.name} in {sample['id']}" for channel in channels), strict=True)
    plane, zero, name = max(planes, key=lambda candidate: candidate[0].std())
    return [*rows, (f"augmented views of {name}", _views(plane, zero, rng))]


def _views(plane: np.ndarray, zero: float, rng: np.random.Generator) -> list[tuple[str, np.ndarray]]:
    pixels, cells = torch.from_numpy(plane)[None, None], []
    for kind, area in CROPS.items():
        views = draw_views(rng, np.array([plane.shape]), np.array([[zero]]), area, [0.5] * VIEWS, AugmentConfig())
        cells += [(kind, view.numpy()) for view in render(pixels, views, VIEW_SIZE)[0, :, 0]]
    return cells
