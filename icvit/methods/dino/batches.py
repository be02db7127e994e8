"""Pretraining batches: a random channel of each image, with the parameters of its crops and masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from icvit.data.augment.canvas import Oversized, pad_and_stack
from icvit.data.augment.drop_path import draw_kept
from icvit.data.augment.views import AugmentConfig, Views, draw_views
from icvit.data.loader import TrainingSamples, concatenate
from icvit.data.order import Stream, generator
from icvit.data.shards import Source
from icvit.distributed import BatchLayout
from icvit.errors import require
from icvit.methods.dino.masks import MaskConfig, draw_masks

GLOBAL_CROPS = 2


@dataclass
class CropConfig:
    global_area: tuple[float, float] = (0.32, 1.0)  # their side is model.image_size
    local_count: int = 8  # small crops an image, which only the student sees
    local_size: int | None = None  # null is 3/7 of a global crop, in whole patches: 96 for 224
    local_area: tuple[float, float] = (0.05, 0.32)  # their share of the image
    blur: tuple[float, float, float] = (1.0, 0.1, 0.5)  # chance for the first global crop, the second, local ones

    def __post_init__(self) -> None:
        for key in ("global_area", "local_area"):
            low, high = getattr(self, key)
            require(0 < low <= high <= 1, f"crops.{key} must be [low, high] within 0 to 1, got [{low}, {high}].")
        require(self.local_count >= 0, f"crops.local_count cannot be negative, got {self.local_count}.")
        require(all(0 <= chance <= 1 for chance in self.blur), f"crops.blur holds chances from 0 to 1: {self.blur}.")


@dataclass
class ChannelConfig:
    # random: `count` channels an image. hcs: as many, drawn anew each step. all: every channel, as one sequence.
    # fused: every channel, in an early-fusion ViT.
    mode: Literal["random", "hcs", "all", "fused"] = "random"
    count: int = 1  # channels an image, for mode=random

    def __post_init__(self) -> None:
        require(self.count >= 1, f"channels.count must be at least 1, got {self.count}.")
        require(self.count == 1 or self.mode == "random", "channels.count only applies to channels.mode=random.")

    def most(self, sources: Sequence[Source]) -> int:
        """The most channels that an image brings to a step. All images of a step bring equally many."""
        fewest = min(sources, key=lambda source: len(source.channel_names))
        available = len(fewest.channel_names)
        require(
            self.count <= available,
            f"channels.count={self.count}, but {fewest.name} has only {available}. Lower it or leave that source out.",
        )
        for source in sources:
            require(
                self.mode != "all" or len(source.channel_names) == available,
                f"channels.mode=all needs sources with equally many channels; {source.name} and {fewest.name} differ.",
            )
            require(
                self.mode != "fused" or source.channel_names == fewest.channel_names,
                f"channels.mode=fused needs the same channels in every source; {source.name} and {fewest.name} differ.",
            )
        return self.count if self.mode == "random" else available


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
    channels: ChannelConfig
    crops: CropConfig
    augment: AugmentConfig
    masks: MaskConfig | None
    image_size: int
    patch_size: int
    drop_rates: list[float]

    def __post_init__(self) -> None:
        self.most_channels = self.channels.most(self.samples.sources)

    def __call__(self, step: int) -> list[MultiCropBatch]:
        count = self.most_channels
        if self.channels.mode == "hcs":
            count = int(generator(self.samples.seed, Stream.STEP, step).integers(1, count + 1))
        return [self._micro_batch(groups, count) for groups in self.layout.groups(step)]

    def _micro_batch(self, groups: range, channel_count: int) -> MultiCropBatch:
        images, rngs, parts = [], [], []
        for number in groups:
            samples, rng = self.samples.group(number)
            channels = self._draw_channels(rng, [sample.source for sample in samples], channel_count)
            read = [self.samples.read(*pair, self.image_size) for pair in zip(samples, channels.tolist(), strict=True)]
            planes, scaled = zip(*read, strict=True)
            origins = torch.tensor([sample.source for sample in samples]), torch.from_numpy(channels)
            parts.append((*origins, *self._draw_views(rng, planes, np.stack([each.zeros for each in scaled]))))
            images += planes
            rngs.append(rng)
        size, local_count = self.layout.group_size, self.crops.local_count
        canvas, oversized = pad_and_stack(images, self.image_size)
        return MultiCropBatch(
            canvas,
            oversized,
            *concatenate(parts),
            global_kept=draw_kept(rngs, size * GLOBAL_CROPS, self.drop_rates),
            local_kept=draw_kept(rngs, size * local_count, self.drop_rates) if local_count else [],
            masks=self._draw_masks(rngs, self.masks) if self.masks else None,
        )

    def _draw_channels(self, rng: np.random.Generator, sources: list[int], count: int) -> np.ndarray:
        """(B, count): a uniform subset of each image's channels, in their stored order."""
        available = np.array([len(self.samples.sources[source].channel_names) for source in sources])
        keys = rng.random((len(sources), available.max())) + (np.arange(available.max()) >= available[:, None])
        return np.sort(keys.argsort()[:, :count])

    def _draw_views(
        self, rng: np.random.Generator, planes: Sequence[np.ndarray], zeros: np.ndarray
    ) -> tuple[Views, Views]:
        sizes, crops = np.array([image.shape[1:] for image in planes]), self.crops
        return (
            draw_views(rng, sizes, zeros, crops.global_area, list(crops.blur[:2]), self.augment),
            draw_views(rng, sizes, zeros, crops.local_area, [crops.blur[2]] * crops.local_count, self.augment),
        )

    def _draw_masks(self, rngs: list[np.random.Generator], config: MaskConfig) -> Masks:
        crops, side = self.layout.group_size * GLOBAL_CROPS, self.image_size // self.patch_size
        hidden = np.concatenate([draw_masks(rng, crops, side, config) for rng in rngs])
        places = np.flatnonzero(hidden)
        weights = 1 / hidden.sum(axis=1)[places // side**2]
        padding = (0, len(rngs) * config.bound(crops, side**2) - len(places))
        return Masks(*map(torch.from_numpy, (hidden, np.pad(places, padding), np.pad(weights, padding))))
