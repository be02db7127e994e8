"""Pretraining batches: a random channel of each image, with the parameters of its crops and masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from icvit.data.augment.canvas import Oversized, pad_and_stack
from icvit.data.augment.drop_path import draw_kept
from icvit.data.augment.views import Views, draw_views
from icvit.data.loader import TrainingSamples, concatenate
from icvit.data.order import Stream, generator
from icvit.distributed import BatchLayout
from icvit.methods.dino.config import GLOBAL_CROPS, PretrainConfig
from icvit.methods.dino.masks import MaskConfig, draw_masks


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
        self.most_channels = self.config.channels.most(self.samples.sources)

    def __call__(self, step: int) -> list[MultiCropBatch]:
        count = self.most_channels
        if self.config.channels.mode == "hcs":
            count = int(generator(self.samples.seed, Stream.STEP, step).integers(1, count + 1))
        return [self._micro_batch(sub_batches, count) for sub_batches in self.layout.sub_batches(step)]

    def _micro_batch(self, sub_batches: range, channel_count: int) -> MultiCropBatch:
        images, rngs, parts = [], [], []
        for number in sub_batches:
            samples, rng = self.samples.sub_batch(number)
            channels = self._draw_channels(rng, [sample.source for sample in samples], channel_count)
            read = [
                self.samples.read(*pair, self.config.model.image_size)
                for pair in zip(samples, channels.tolist(), strict=True)
            ]
            planes, scaled = zip(*read, strict=True)
            origins = torch.tensor([sample.source for sample in samples]), torch.from_numpy(channels)
            parts.append((*origins, *self._draw_views(rng, planes, np.stack([each.zeros for each in scaled]))))
            images += planes
            rngs.append(rng)
        size, local_count = self.layout.group_size, self.config.crops.local_count
        canvas, oversized = pad_and_stack(images, self.config.model.image_size)
        return MultiCropBatch(
            canvas,
            oversized,
            *concatenate(parts),
            global_kept=draw_kept(rngs, size * GLOBAL_CROPS, self.drop_rates),
            local_kept=draw_kept(rngs, size * local_count, self.drop_rates) if local_count else [],
            masks=self._draw_masks(rngs, self.config.masks) if self.config.loss.patch else None,
        )

    def _draw_channels(self, rng: np.random.Generator, sources: list[int], count: int) -> np.ndarray:
        """(B, count): a uniform subset of each image's channels, in their stored order."""
        available = np.array([len(self.samples.sources[source].channel_names) for source in sources])
        keys = rng.random((len(sources), available.max())) + (np.arange(available.max()) >= available[:, None])
        return np.sort(keys.argsort()[:, :count])

    def _draw_views(
        self, rng: np.random.Generator, planes: Sequence[np.ndarray], zeros: np.ndarray
    ) -> tuple[Views, Views]:
        sizes, crops = np.array([image.shape[1:] for image in planes]), self.config.crops
        return (
            draw_views(rng, sizes, zeros, crops.global_area, list(crops.blur[:2]), self.config.augment),
            draw_views(rng, sizes, zeros, crops.local_area, [crops.blur[2]] * crops.local_count, self.config.augment),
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
