"""Statistics of valid pixels, gathered piece by piece."""

import math
from dataclasses import dataclass

import numpy as np

from icvit.data.shards import is_valid

BLOCK = 2**15  # pixels at a time, so that their float64 copy stays in the cache
ONES = np.ones(BLOCK)


def valid_values(plane: np.ndarray, nodata: float | None) -> np.ndarray:
    if nodata is None and plane.dtype.kind != "f":
        return plane.ravel()
    valid = is_valid(plane, nodata)
    return plane.ravel() if valid.all() else plane[valid]


@dataclass
class Moments:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # sum of squared deviations from the mean
    min: float = math.inf
    max: float = -math.inf

    def add(self, values: np.ndarray) -> None:
        if not values.size:
            return
        low, high = float(values.min()), float(values.max())
        exact = values.dtype.kind != "f" and values.itemsize <= 2  # a block's sums then fit float64's 53 bits
        number, origin = (int, 0.0) if exact else (float, low)  # a large offset would swallow the variance
        total, squares, count = number(0), number(0), values.size
        for start in range(0, count, BLOCK):
            block = values[start : start + BLOCK].astype(np.float64)
            if origin:
                block -= origin
            total += number(block.dot(ONES[: block.size]))  # faster than sum()
            squares += number(block.dot(block))
        self.merge(Moments(count, origin + total / count, (squares * count - total * total) / count, low, high))

    def merge(self, other: "Moments") -> None:
        """The pairwise update of Chan, Golub and LeVeque."""
        if other.count:
            gap, share = other.mean - self.mean, other.count / (self.count + other.count)
            self.squares += other.squares + gap * gap * self.count * share
            self.mean += gap * share
            self.count += other.count
            self.min, self.max = min(self.min, other.min), max(self.max, other.max)

    def summary(self) -> tuple[float, float, float, float]:
        """Mean, standard deviation, least and greatest; zeros where no pixel is valid."""
        if not self.count:
            return 0.0, 0.0, 0.0, 0.0
        return self.mean, math.sqrt(max(self.squares, 0) / self.count), self.min, self.max


class ChannelMoments:
    """Of `(C, H, W)` images. Small ones wait to be counted together, as a call costs more than their pixels."""

    def __init__(self, channels: int) -> None:
        self._moments = [Moments() for _ in range(channels)]
        self._waiting: list[np.ndarray] = []
        self._pixels = 0
        self._nodata: float | None = None

    def add(self, image: np.ndarray, nodata: float | None) -> None:
        if nodata != self._nodata:
            self._count()
        self._waiting.append(image.reshape(len(image), -1))
        self._pixels, self._nodata = self._pixels + image[0].size, nodata
        if self._pixels >= BLOCK // 2:
            self._count()

    def result(self) -> list[Moments]:
        self._count()
        return self._moments

    def _count(self) -> None:
        if self._waiting:
            planes = np.concatenate(self._waiting, axis=1) if len(self._waiting) > 1 else self._waiting[0]
            for moments, plane in zip(self._moments, planes, strict=True):
                moments.add(valid_values(plane, self._nodata))
        self._waiting, self._pixels = [], 0
