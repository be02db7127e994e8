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
        total = squares = 0.0
        for start in range(0, values.size, BLOCK):
            block = values[start : start + BLOCK].astype(np.float64)
            block -= low  # a large offset would swallow the variance
            total += float(block @ ONES[: block.size])  # faster than sum()
            squares += float(block @ block)
        self.merge(Moments(values.size, low + total / values.size, squares - total * total / values.size, low, high))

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
