"""How large the images of sources are, and the model input that suits them."""

import math
from collections.abc import Sequence

import numpy as np

from icvit.data.shards import Source

PATCH_SIZES, LEAST_GRID = (16, 8, 4), 8


def has_one_size(source: Source) -> bool:
    return all(least == most for least, most in (source.manifest.height, source.manifest.width))


def typical_side(sources: Sequence[Source], long: bool) -> float:
    """The long or the short side of the median image's source."""
    sides = [math.sqrt(math.prod(map(max if long else min, s.manifest.height, s.manifest.width))) for s in sources]
    return float(np.quantile(sides, 0.5, weights=[max(1, s.count("train")) for s in sources], method="inverted_cdf"))


def input_shape(
    sources: Sequence[Source], largest: int, size: int | None, patch_size: int | None, pad: bool = True
) -> dict[str, int]:
    """Images keep their own size up to `largest`, in whole patches. `size` and `patch_size` are given if fixed."""
    side = size or min(typical_side(sources, long=pad), largest)
    if patch_size is None:
        fitting = [patch for patch in PATCH_SIZES if not size or size % patch == 0] or list(PATCH_SIZES)
        patch_size = next((patch for patch in fitting if side >= (LEAST_GRID - 0.5) * patch), fitting[-1])
    return {"model.patch_size": patch_size, "model.image_size": size or max(2, round(side / patch_size)) * patch_size}
