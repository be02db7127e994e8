"""A finetuned model's predictions beside the truth."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from matplotlib.colors import to_rgb

from icvit.api.model import Model
from icvit.data.shards import UNLABELLED
from icvit.inference.maps import label_strips, whole_maps
from icvit.inference.tiling import Scene
from icvit.reporting.pictures import COLOURS, png, stretch
from icvit.targets.train_windows import label_rasters

SHOWN_MAPS, SHOWN_SIDE, PICTURE_SIDE = 4, 512, 256  # of a larger image, a part is shown
NO_CLASS = "#ffffff"


@dataclass
class Maps:
    examples: list[tuple[str, dict[str, str]]]  # an id, and pictures by their titles
    legend: list[tuple[str, str]]


def caption(model: Model, row: dict[str, object], image: np.ndarray) -> str | None:
    """An image's truth and, from a finetuned model, its prediction."""
    truth = row.get(model.inference.target.column or "label")
    if not model.classes:
        return None if truth is None else str(truth)
    predicted = ", ".join(map(_short, np.atleast_1d(model.predict(image)).tolist())) or "none"
    return f"Predicted {predicted}" if truth is None else f"{_short(truth)}, predicted {predicted}"


def _short(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def draw_maps(model: Model, rows: pa.Table) -> Maps:
    """Of the first `rows` that have labels, with those that were not trained on first."""
    inference, source, names = model.inference, model.inference.source, model.classes
    unlabelled = rows["labelled_pixels"].to_numpy() == 0 if source.has_label_rasters else np.zeros(len(rows))
    rows = rows.take(np.lexsort((rows["split"].to_numpy() == "train", unlabelled))[:SHOWN_MAPS])
    colours = [COLOURS[number % len(COLOURS)] for number in range(len(names))]
    palette, examples = np.array([to_rgb(colour) for colour in [*colours, NO_CLASS]]), []
    rasters = label_rasters(source, rows, names) if source.has_label_rasters else [None] * len(rows)
    for row, truth in zip(rows.to_pylist(), rasters, strict=True):
        image = source.read_valid(row["shard"], row["slot"], source.channel_indices(inference.channels))
        part = _shown_part(image.shape[1:], truth)
        (predicted,) = whole_maps(label_strips(inference, [Scene.of(image[part], inference.nodata)], 0))
        pictures = {"Image": _composite(image[part])}
        pictures |= {} if truth is None else {"Truth": palette[truth[part]]}
        pictures["Prediction"] = palette[predicted]
        uris = {title: png(values, side=PICTURE_SIDE, smooth=title == "Image") for title, values in pictures.items()}
        examples.append((f"{row['id']} ({row['split']})", uris))
    return Maps(examples, [*zip(names, colours, strict=True), ("unlabelled, or no data", NO_CLASS)])


def _shown_part(shape: Sequence[int], truth: np.ndarray | None) -> tuple:
    """Around the middle or, if that has no labels, around the first labelled pixel."""

    def around(point: np.ndarray) -> tuple:
        top, left = np.clip(point - SHOWN_SIDE // 2, 0, np.maximum(np.array(shape) - SHOWN_SIDE, 0))
        return np.s_[..., top : top + SHOWN_SIDE, left : left + SHOWN_SIDE]

    middle = around(np.array(shape) // 2)
    if truth is None or truth[middle].max() != UNLABELLED:
        return middle
    return around(np.array(np.unravel_index((truth != UNLABELLED).argmax(), shape)))


def _composite(image: np.ndarray) -> np.ndarray:
    """(C, H, W) -> (H, W, 3), from three channels that lie far apart."""
    chosen = image[((np.arange(3) + 0.5) * len(image) / 3).astype(int)]
    darkest = np.fmin.reduce(chosen, axis=(1, 2), keepdims=True)
    return stretch(np.nan_to_num(np.fmax(chosen, darkest)), axis=(1, 2)).transpose(1, 2, 0)
