"""Block masks for the patch loss, padded so that a batch's shapes never change."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from icvit.errors import require
from icvit.ranges import Count, PositiveShare

MAX_LOG_ASPECT = math.log(1 / 0.3)
MAX_FAILURES = 10


@dataclass
class MaskConfig:
    share: PositiveShare = 0.5  # of the global crops get a mask
    ratio: tuple[float, float] = (0.1, 0.5)  # of a masked crop's patches are hidden
    min_block: Count = 4  # patches in a rectangle
    max_block: PositiveShare = 0.5  # share of a crop's patches in one rectangle

    def __post_init__(self) -> None:
        require(0 <= self.ratio[0] <= self.ratio[1] <= 1, f"masks.ratio must be [low, high] in 0 to 1: {self.ratio}.")

    def bin_edges(self, crops: int, patches: int) -> np.ndarray:
        """Each masked crop draws its count from its own bin, which bounds a sub-batch's total tightly."""
        return np.linspace(*self.ratio, max(1, int(self.share * crops)) + 1) * patches

    def bound(self, crops: int, patches: int) -> int:
        """The most patches that can be hidden in a sub-batch of `crops`."""
        return max(1, int(self.bin_edges(crops, patches)[1:].astype(int).sum()))


def draw_masks(rng: np.random.Generator, crops: int, side: int, config: MaskConfig) -> np.ndarray:
    """(crops, side * side), true where a patch is hidden."""
    edges = config.bin_edges(crops, side * side)
    counts = rng.uniform(edges[:-1], edges[1:]).astype(int).tolist()
    masks, uniforms = np.zeros((crops, side * side), bool), _uniforms(rng)
    for crop, count in zip(rng.permutation(crops), counts, strict=False):
        masks[crop] = _rectangles(uniforms, count, side, config)
        if shortfall := count - np.count_nonzero(masks[crop]):  # made up with single patches, as in DINOv3
            masks[crop, rng.permutation(np.flatnonzero(~masks[crop]))[:shortfall]] = True
    return masks


def _uniforms(rng: np.random.Generator) -> Iterator[list[float]]:
    while True:
        yield from rng.random((128, 4)).tolist()


def _rectangles(uniforms: Iterator[list[float]], count: int, side: int, config: MaskConfig) -> np.ndarray:
    """Add random rectangles until `count` patches are hidden, or ten in a row fail.

    The grid is one integer with a bit per patch, which makes an attempt a few machine operations.
    """
    hidden, failures = 0, 0
    while (room := min(count - hidden.bit_count(), int(config.max_block * side * side))) and failures < MAX_FAILURES:
        u_area, u_aspect, u_top, u_left = next(uniforms)
        area = config.min_block + u_area * (room - config.min_block)
        aspect = math.exp((2 * u_aspect - 1) * MAX_LOG_ASPECT)
        height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        failures += 1
        if height < side and width < side:
            column = ((1 << height * side) - 1) // ((1 << side) - 1)  # one bit in each of `height` rows
            corner = int(u_top * (side - height + 1)) * side + int(u_left * (side - width + 1))
            rectangle = column * ((1 << width) - 1) << corner
            if 0 < (rectangle & ~hidden).bit_count() <= room:
                hidden, failures = hidden | rectangle, 0
    packed = np.frombuffer(hidden.to_bytes(side * side // 8 + 1, "little"), np.uint8)
    return np.unpackbits(packed, count=side * side, bitorder="little")
