"""Whole images in a given order, unaugmented, for embedding and scoring."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icvit.data.loader import stream
from icvit.data.scaling import standardize
from icvit.data.shards import Channel, Source

MAX_BATCH_PIXELS = 2**26  # as stored, before resizing

Fit = Literal["crop", "squeeze"]
Interpolation = Literal["bicubic", "bilinear"]


def fit_square(images: Tensor, size: int, fit: Fit, interpolation: Interpolation) -> Tensor:
    """(B, C, H, W) -> (B, C, size, size): resize the short side and take the centre, or squeeze the whole image."""
    shape = list(images.shape[-2:])
    resized = [size, size] if fit == "squeeze" else [int(size * side / min(shape)) for side in shape]
    if resized != shape:
        images = F.interpolate(images, resized, mode=interpolation, antialias=True)
    top, left = (round((side - size) / 2) for side in resized)
    return images[..., top : top + size, left : left + size]


@dataclass
class Images:
    """Samples of a source, standardised with `statistics` or, with None, each plane by its own."""

    source: Source
    places: np.ndarray  # (n, 2): shard and slot
    channels: Sequence[int]
    statistics: Sequence[Channel] | None
    size: int
    fit: Fit = "crop"
    interpolation: Interpolation = "bicubic"
    equal_exposure: bool = False

    def batches(self, batch_size: int, workers: int, device: torch.device) -> Iterator[Tensor]:
        """(B, C, size, size) on the device, in the order of the places."""
        largest = self.source.manifest.height[1] * self.source.manifest.width[1] * len(self.channels)
        self._batch_size = max(1, min(batch_size, MAX_BATCH_PIXELS // largest))
        for stacks in stream(self._read, range(0, len(self.places), self._batch_size), workers, device):
            yield torch.cat([fit_square(stack, self.size, self.fit, self.interpolation) for stack in stacks])

    def _read(self, start: int) -> list[Tensor]:
        """A batch, as stacks of neighbours that have one size."""
        places = self.places[start : start + self._batch_size].tolist()
        images = [self.source.read_valid(shard, slot, self.channels) for shard, slot in places]
        for image in images:
            standardize(image, self.statistics, self.equal_exposure)
        return [torch.from_numpy(np.stack(list(same))) for _, same in itertools.groupby(images, key=np.shape)]
