"""`intensity`: plain statistics of each channel, as a baseline that every network should beat."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter
from torch import Tensor

from icvit.data.images import Inputs, Preprocessing
from icvit.inference.encoders.base import Encoder, join_grids
from icvit.inference.request import EncoderRequest
from icvit.weights.matching import Scaling

QUANTILES, SIGMAS = (0.01, 0.1, 0.5, 0.9, 0.99), (1, 2, 4)
NEIGHBOURHOOD = 5  # pixels a side
NAMES = (
    *("mean", "std", *(f"q{100 * share:02.0f}" for share in QUANTILES)),
    *("centre", "middle", "border", "centre_contrast", "skew", "edges", *(f"texture{sigma}" for sigma in SIGMAS)),
)


def measure(planes: np.ndarray) -> np.ndarray:
    """(n, H, W) in stored units, with NaN for missing pixels -> (n, len(NAMES)).

    Brightness is given as a cube root. Like a logarithm it tames long tails, and it needs no unit to take 0 or less.
    """
    count, height, width = planes.shape
    valid = np.isfinite(planes)
    rows, columns = (abs(np.arange(side) + 0.5 - side / 2) / (side / 2) for side in (height, width))
    reach = np.maximum.outer(rows, columns)  # 0 at the centre, and 1 at the edge

    def mean(values: np.ndarray, where: np.ndarray | bool = True) -> np.ndarray:
        counted = valid & where
        return values.sum(axis=(1, 2), where=counted, dtype=np.float64) / counted.sum(axis=(1, 2)).clip(min=1)

    level = mean(planes)
    centred = np.where(valid, planes - level[:, None, None], 0)
    std = np.sqrt(mean(centred**2))
    scores = (centred / np.where(std > 0, std, 1)[:, None, None]).astype(np.float32)
    ordered = np.sort(np.where(valid, planes, np.inf).reshape(count, -1), axis=1)
    places = np.outer(valid.sum(axis=(1, 2)) - 1, QUANTILES).round().astype(np.int64).clip(min=0)
    quantiles = np.nan_to_num(np.take_along_axis(ordered, places, axis=1), posinf=0)
    parts = reach <= max(1 / 4, reach.min()), reach <= max(1 / 2, reach.min()), reach >= min(3 / 4, reach.max())
    centre, middle, border = (mean(centred, part) for part in parts)
    blurred = [scores, *(gaussian_filter(scores, sigma, axes=(1, 2)) for sigma in SIGMAS)]
    steps = abs(np.diff(scores, axis=1, append=scores[:, -1:])) + abs(np.diff(scores, axis=2, append=scores[..., -1:]))
    brightness = np.column_stack([level, std, quantiles, level + centre, level + middle, level + border])
    shape = [(centre - border) / np.where(std > 0, std, 1), np.cbrt(mean(scores**2 * scores)), mean(steps)]
    texture = [np.sqrt(mean((fine - coarse) ** 2)) for fine, coarse in itertools.pairwise(blurred)]
    return np.column_stack([np.cbrt(brightness), *shape, *texture]).astype(np.float32)


@dataclass(frozen=True)
class _Measuring(Preprocessing):
    """Loader workers do all the work, on images of any size, and hand the result over as levels."""

    def scale(self, images: Sequence[np.ndarray | Tensor]) -> list[Inputs]:
        measured = torch.from_numpy(np.stack([measure(np.asarray(image)) for image in images]))
        return [Inputs(torch.empty(*measured.shape[:2], 0, 0), measured)]


class Intensity(Encoder):
    name, fingerprint = "intensity", "intensity-1"  # the number rises if the features change
    width, feature_names, mixed_scales = len(NAMES), NAMES, True

    def __init__(self, request: EncoderRequest) -> None:
        super().__init__(request)
        self.request = request
        self.scale_by(Scaling(None, "none"))

    def in_windows(self) -> Encoder:
        return _LocalIntensity(self.request)

    @property
    def preprocessing(self) -> Preprocessing:
        return _Measuring(**vars(super().preprocessing))

    def batch_size(self, planes: int) -> int:
        return self.config.batch_size

    def encode(self, inputs: Inputs) -> Tensor:
        return inputs.levels


class _LocalIntensity(Encoder):
    """Each pixel's value, and the mean and standard deviation around it."""

    size, width = 32, 3

    def __init__(self, request: EncoderRequest) -> None:
        super().__init__(request)
        self.scale_by(request.scaling())

    def grid_features(self, inputs: Inputs) -> Tensor:
        planes = inputs.planes
        mean, squares = (
            F.avg_pool2d(part, NEIGHBOURHOOD, 1, NEIGHBOURHOOD // 2, count_include_pad=False)
            for part in (planes, planes**2)
        )
        return join_grids(torch.stack([planes, mean, (squares - mean**2).relu().sqrt()], dim=-1), self.config.features)
