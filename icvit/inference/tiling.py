"""Images of any size through a model that takes a square: overlapping windows, blended into one map.

Windows are batched across rows and images, and a map is handed on in strips, so memory follows an image's width alone.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from icvit.data.images import copy_valid, pad_with


@dataclass(eq=False)
class Scene:
    height: int
    width: int
    read: Callable[[slice], np.ndarray]  # rows -> (C, rows, width) in stored units
    nodata: float | None = None
    block: int = 1  # rows are read in multiples of this many, so that a compressed tile is decoded once

    @classmethod
    def of(cls, image: Any, nodata: float | None = None) -> Self:
        """Of an array or a tensor (C, H, W)."""
        return cls(image.shape[1], image.shape[2], lambda rows: image[:, rows], nodata, image.shape[1])


class Strip(NamedTuple):
    """Finished rows of a map."""

    scene: Scene
    values: Tensor  # (K, rows, width), on the model's device
    missing: np.ndarray  # (rows, width): true where no channel has a value


class _Window(NamedTuple):
    canvas: "_Canvas"
    left: int
    missing: np.ndarray  # (size, size)
    finishes: int  # rows that are whole after this window


def starts(length: int, size: int, overlap: float) -> list[int]:
    """Where windows begin along an axis. The last ends with it."""
    last = max(length - size, 0)
    return [*range(0, last, max(1, round(size * (1 - overlap)))), last]


def taper(size: int, overlap: float) -> Tensor:
    """(size,): a window's weight fades to nothing across its overlap, so no edge of a window shows in the map."""
    places = torch.arange(size) + 0.5
    return (torch.minimum(places, size - places) / max(1, size * overlap)).clamp(max=1)


def blend(
    scenes: Iterable[Scene], forward: Callable[[list[np.ndarray]], Tensor], size: int, batch_size: int, overlap: float
) -> Iterator[Strip]:
    """Each scene's strips from the top down.

    `forward` takes windows (C, size, size), with NaN for missing pixels and past an edge, to (B, K, size, size).
    It is spared those that hold nothing, so a strip of them may have K = 0.
    """
    for batch in _batches(_windows(scenes, size, overlap), batch_size):
        given = [pixels for _, pixels in batch if pixels is not None]
        outputs = iter(forward(given) if given else ())
        for window, pixels in batch:
            window.canvas.add(window, None if pixels is None else next(outputs))
            if window.finishes:
                yield window.canvas.take(window.finishes)


Cut = tuple[_Window, np.ndarray | None]


def _batches(windows: Iterator[Cut], size: int) -> Iterator[list[Cut]]:
    """With `size` windows that hold pixels, unless very many are empty."""
    batch, filled = [], 0
    for window in windows:
        batch.append(window)
        filled += window[1] is not None
        if filled == size or len(batch) == 16 * size:
            yield batch
            batch, filled = [], 0
    yield batch


def _windows(scenes: Iterable[Scene], size: int, overlap: float) -> Iterator[Cut]:
    for scene in scenes:
        tops, lefts = starts(scene.height, size, overlap), starts(scene.width, size, overlap)
        canvas = _Canvas(scene, taper(size, overlap), tops, lefts)
        for band, (top, following) in zip(
            _bands(scene, tops, size), itertools.pairwise([*tops, scene.height]), strict=True
        ):
            for left in lefts:
                pixels = pad_with(copy_valid(band[..., left : left + size], scene.nodata), size, np.nan)
                missing = ~np.isfinite(pixels[0])
                if missing.any():
                    missing = ~np.isfinite(pixels).any(axis=0)
                window = _Window(canvas, left, missing, following - top if left == lefts[-1] else 0)
                yield window, None if missing.all() else pixels


def _bands(scene: Scene, tops: list[int], size: int) -> Iterator[np.ndarray]:
    """The rows of each line of windows. Every row is read once."""
    blocks: list[tuple[int, np.ndarray]] = []
    end = 0
    for top in tops:
        bottom = min(top + size, scene.height)
        # A copy of the last rows, so that their block is freed before the next is read.
        if end < bottom:
            blocks = [
                (max(top, at), rows[:, max(top - at, 0) :].copy()) for at, rows in blocks if at + rows.shape[1] > top
            ]
            start, end = end, min(bottom + -bottom % scene.block, scene.height)
            blocks.append((start, scene.read(slice(start, end))))
        parts = [rows[:, max(top - at, 0) : bottom - at] for at, rows in blocks]
        yield parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


class _Canvas:
    """The weighted sums over one line of windows."""

    def __init__(self, scene: Scene, taper: Tensor, tops: list[int], lefts: list[int]) -> None:
        self.scene, self.size, self.top = scene, len(taper), 0
        self.weights = torch.outer(taper, taper)
        # The weights are a product of one for the row and one for the column, and so is their sum at a pixel.
        self.row_totals, self.column_totals = (
            torch.zeros(places[-1] + self.size).index_add_(
                0, (torch.tensor(places)[:, None] + torch.arange(self.size)).flatten(), taper.repeat(len(places))
            )
            for places in (tops, lefts)
        )
        self.missing = np.ones((self.size, len(self.column_totals)), bool)
        self.sums = torch.zeros(0, *self.missing.shape)

    def add(self, window: _Window, values: Tensor | None) -> None:
        columns = slice(window.left, window.left + self.size)
        self.missing[:, columns] = window.missing
        if values is not None:
            if not len(self.sums):
                self.sums = values.new_zeros(len(values), *self.missing.shape)
                self.weights, self.row_totals, self.column_totals = (
                    part.to(values) for part in (self.weights, self.row_totals, self.column_totals)
                )
            self.sums[..., columns].addcmul_(values, self.weights)

    def take(self, rows: int) -> Strip:
        totals = torch.outer(self.row_totals[self.top : self.top + rows], self.column_totals[: self.scene.width])
        done = np.s_[..., :rows, : self.scene.width]
        strip = Strip(self.scene, self.sums[done] / totals, self.missing[done].copy())
        self.sums[:, : self.size - rows] = self.sums[:, rows:].clone()
        self.sums[:, self.size - rows :] = 0
        self.top += rows
        return strip
