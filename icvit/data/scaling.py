"""From stored values to what a model sees: z-scores in float32, never clipped."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from icvit.data.shards import Channel

Normalization = Literal["dataset", "per-image"]


def standardize(planes: np.ndarray, channels: Sequence[Channel] | None) -> np.ndarray:
    """Z-score float32 (C, H, W) in place, by the channels' statistics or, with None, by each plane's own.

    Nodata, NaN and infinity become 0, the mean. Returns (C,): where a stored 0 now lies.
    """
    zeros = np.empty(len(planes), np.float32)
    for index, plane in enumerate(planes):
        valid = np.isfinite(plane)
        if channels is not None:
            mean, std = channels[index].mean, channels[index].std
        elif valid.any():
            mean, std = (
                float(plane.mean(where=valid, dtype=np.float64)),
                float(plane.std(where=valid, dtype=np.float64)),
            )
        else:
            mean, std = 0.0, 1.0
        std = std or 1.0  # a constant channel
        plane -= mean
        plane /= std
        if not valid.all():
            plane[~valid] = 0
        zeros[index] = -mean / std
    return zeros
