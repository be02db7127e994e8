"""Pretraining batches: a random channel of each image, with the parameters of its crops and masks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from icvit.data.augment.canvas import Oversized
from icvit.data.augment.drop_path import draw_kept
from icvit.data.augment.views import Views
from icvit.data.loader import TrainingSamples, concatenate
from icvit.distributed import BatchLayout
from icvit.methods.dino.config import GLOBAL_CROPS, PretrainConfig
from icvit.methods.dino.masks import MaskConfig, draw_masks
from icvit.methods.planes import PlaneReader, SubBatch


class Masks(NamedTuple):
    hidden: Tensor  # (2B, N)
    places: Tensor  # (M,): the hidden patches, as indices into the flattened (2B, N), padded to a fixed M
    weights: Tensor  # (M,): 1 / the crop's count of hidden patches; 0 for padding


class MultiCropBatch(NamedTuple):
    planes: Tensor  # (B, C, H, W), standardised
    oversized: list[Oversized]
    sources: Tensor  # (B,)
    channels: Tensor  # (B, C)
    global_views: Views
    local_views: Views
    global_kept: list[Tensor | None]
    local_kept: list[Tensor | None]
    masks: Masks | None


@dataclass
class MultiCropBatches:
    """Called with a step, gives this process's micro-batches."""

    samples: TrainingSamples
    layout: BatchLayout
    config: PretrainConfig
    drop_rates: list[float]

    def __post_init__(self) -> None:
        self.read = PlaneReader(self.samples, self.config.channels, self.config.model.image_size)

    def __call__(self, step: int) -> list[MultiCropBatch]:
        return [self._micro_batch(self.read(step, numbers)) for numbers in self.layout.sub_batches(step)]

    def _micro_batch(self, parts: list[SubBatch]) -> MultiCropBatch:
        size, local_count, rngs = self.layout.group_size, self.config.crops.local_count, [part.rng for part in parts]
        canvas, oversized = self.read.canvas(parts)
        return MultiCropBatch(
            canvas,
            oversized,
            *concatenate([self._draw_crops(part) for part in parts]),
            global_kept=draw_kept(rngs, size * GLOBAL_CROPS, self.drop_rates),
            local_kept=draw_kept(rngs, size * local_count, self.drop_rates) if local_count else [],
            masks=self._draw_masks(rngs, self.config.masks) if self.config.loss.patch else None,
        )

    def _draw_crops(self, part: SubBatch) -> tuple[Tensor, Tensor, Views, Views]:
        crops, augment = self.config.crops, self.config.augment
        return (
            torch.from_numpy(part.sources),
            torch.from_numpy(part.channels),
            part.views(crops.global_area, list(crops.blur[:2]), augment),
            part.views(crops.local_area, [crops.blur[2]] * crops.local_count, augment),
        )

    def _draw_masks(self, rngs: list[np.random.Generator], config: MaskConfig) -> Masks:
        crops, side = (
            self.layout.group_size * GLOBAL_CROPS,
            self.config.model.image_size // self.config.model.patch_size,
        )
        hidden = np.concatenate([draw_masks(rng, crops, side, config) for rng in rngs])
        places = np.flatnonzero(hidden)
        weights = 1 / hidden.sum(axis=1)[places // side**2]
        padding = (0, len(rngs) * config.bound(crops, side**2) - len(places))
        return Masks(*map(torch.from_numpy, (hidden, np.pad(places, padding), np.pad(weights, padding))))
