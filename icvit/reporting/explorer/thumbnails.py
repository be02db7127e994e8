"""Small pictures of many samples, as grey WebP sheets: a row of tiles for each sample, and a tile for each channel."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from icvit.console import progress
from icvit.data.shards import Source
from icvit.errors import require

PIXELS = 160_000_000  # in all, by default. They take about 20 MB
SIDES = (96, 64, 48, 32)  # whole blocks of WebP, so that no tile bleeds into the next
MAX_CHANNELS = 8
PER_SHEET = 64
CONTRAST_SAMPLES, CONTRAST_PERCENTILES = 128, (1, 99.7)


@dataclass
class Thumbnails:
    channels: list[str]
    side: int
    places: np.ndarray  # (points,) among the pictured samples, or -1
    sheets: list[str]  # in base64


def draw_thumbnails(source: Source, ids: pa.ChunkedArray, channels: Sequence[str], most: int | None) -> Thumbnails:
    """Of the samples `ids`, or of as many as fit. All share one contrast for each channel, so they can be compared."""
    index, rng = source.table(), np.random.default_rng(0)
    rows = pc.index_in(ids, index["id"]).fill_null(-1).to_numpy()
    require((rows >= 0).any(), f"{source.name} has no sample '{ids[0]}'. Give --data the images that were embedded.")
    names = ([name for name in channels if name in source.channel_names] or source.channel_names)[:MAX_CHANNELS]
    fitting, indices = PIXELS // len(names), source.channel_indices(names)
    chosen = rng.permutation(np.flatnonzero(rows >= 0))[: most or fitting // SIDES[-1] ** 2]
    largest = 16 * math.ceil(max(*source.manifest.height, *source.manifest.width) / 16)
    side = next((side for side in SIDES if side <= largest and len(chosen) * side**2 <= fitting), SIDES[-1])
    shards, slots = (index[name].to_numpy()[rows] for name in ("shard", "slot"))

    def read(point: int) -> np.ndarray:
        return source.read_valid(int(shards[point]), int(slots[point]), indices)

    low, high = _contrast([_thinned(read(point)) for point in chosen[:CONTRAST_SAMPLES]])
    chosen = chosen[np.lexsort((slots[chosen], shards[chosen]))]  # as they lie on the disk
    places, sheets = np.full(len(rows), -1), []
    places[chosen] = np.arange(len(chosen))
    with progress("Drawing pictures", len(chosen)) as advance:
        for start in range(0, len(chosen), PER_SHEET):
            points = chosen[start : start + PER_SHEET]
            sheet = Image.new("L", (len(names) * side, len(points) * side))
            for row, point in enumerate(points):
                planes = np.fmax(np.minimum((read(point) - low) * (255 / (high - low)), 255), 0)  # NaN turns black
                for column, plane in enumerate(planes.astype(np.uint8)):
                    size = [max(round(length * side / max(plane.shape)), 1) for length in plane.shape[::-1]]
                    tile = Image.fromarray(plane).resize((size[0], size[1]), Image.Resampling.BILINEAR)
                    sheet.paste(tile, (column * side, row * side))
            sheet.save(file := io.BytesIO(), "webp", quality=70, method=1)
            sheets.append(base64.b64encode(file.getvalue()).decode())
            advance(len(points))
    return Thumbnails(names, side, places, sheets)


def _thinned(image: np.ndarray) -> np.ndarray:
    step = max(image.shape[1:]) // 64 or 1
    return image[:, ::step, ::step].reshape(len(image), -1).copy()


def _contrast(samples: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """(C, 1, 1) each: what is drawn as black and as white."""
    valid = (values[~np.isnan(values)] for values in np.concatenate(samples, axis=1))
    ends = [np.percentile(values, CONTRAST_PERCENTILES) if len(values) else (0, 1) for values in valid]
    low, high = np.array(ends, np.float32).T[..., None, None]
    return low, np.where(high > low, high, low + np.maximum(np.abs(low), 1))
