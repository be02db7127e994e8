"""From stored values to what a model sees: z-scores in float32, never clipped."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from icvit.data.shards import Channel

# dataset: z-score by the channel's statistics. per-image: by the plane's own. exposure: as dataset, after multiplying
# the plane to the channel's root mean square, which takes out the lamp and the gain but keeps the contrast.
Normalization = Literal["exposure", "dataset", "per-image"]

LEAST_SQUARES = 1e-20  # a smaller sum has lost digits in float32


def statistics_for(normalize: Normalization, channels: Sequence[Channel]) -> Sequence[Channel] | None:
    """What `standardize` takes for the channels of a training source."""
    return None if normalize == "per-image" else channels


def standardize(planes: np.ndarray, channels: Sequence[Channel] | None, equal_exposure: bool = False) -> np.ndarray:
    """Z-score float32 (C, H, W) in place, by the channels' statistics or, with None, by each plane's own.

    Nodata, NaN and infinity become 0, the mean. Returns (C,): where a stored 0 now lies.
    """
    zeros = np.empty(len(planes), np.float32)
    for index, plane in enumerate(planes):
        # One quick pass measures an ordinary plane, and shows that it has no missing pixel.
        squares = float(np.einsum("ij,ij->i", plane, plane).sum(dtype=np.float64))
        valid = None if LEAST_SQUARES < squares < math.inf else np.isfinite(plane)
        values = plane.ravel() if valid is None else plane[valid]
        if channels is None:
            mean = float(values.mean(dtype=np.float64)) if len(values) else 0.0
            std = _root_mean_square(np.subtract(values, mean, dtype=np.float64)) or 1.0
        else:
            mean, std = channels[index].mean, channels[index].std or 1.0  # it is 0 for a constant channel
            if equal_exposure and (usual := math.hypot(mean, channels[index].std)):
                own = math.sqrt(squares / plane.size) if valid is None else _root_mean_square(values)
                if own:
                    mean, std = mean * own / usual, std * own / usual
        plane -= mean
        plane /= std
        if valid is not None:
            plane[~valid] = 0
        zeros[index] = -mean / std
    return zeros


def _root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(np.einsum("i,i", values, values, dtype=np.float64) / max(1, len(values)))
