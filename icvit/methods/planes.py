"""Which channels of an image pretraining sees, and reading them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from icvit.data.augment.canvas import Oversized, pad_and_stack
from icvit.data.augment.views import AugmentConfig, Views, draw_views
from icvit.data.loader import TrainingSamples
from icvit.data.order import Stream, generator
from icvit.data.shards import Source
from icvit.errors import require
from icvit.ranges import Count


@dataclass
class ChannelConfig:
    # random: `count` channels an image. hcs: as many, drawn anew each step. all: every channel, as one sequence.
    # fused: every channel, in an early-fusion ViT.
    mode: Literal["random", "hcs", "all", "fused"] = "random"
    count: Count = 1  # channels an image, for mode=random

    def __post_init__(self) -> None:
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


class SubBatch(NamedTuple):
    images: Sequence[np.ndarray]  # (C, H, W) each, standardised
    sources: np.ndarray  # (n,)
    channels: np.ndarray  # (n, C)
    zeros: np.ndarray  # (n, C): where a stored 0 now lies
    rng: np.random.Generator  # of all else that is random about it

    def views(
        self, area: tuple[float, float], blur_chances: list[float], augment: AugmentConfig, of_aspect: float = np.inf
    ) -> Views:
        """Of each image, one for each chance."""
        sizes = np.array([image.shape[1:] for image in self.images])
        return draw_views(self.rng, sizes, self.zeros, area, blur_chances, augment, of_aspect)


class PlaneReader:
    def __init__(self, samples: TrainingSamples, config: ChannelConfig, view_size: int) -> None:
        self.samples, self.config, self.view_size = samples, config, view_size
        self.most_channels = config.most(samples.sources)

    def __call__(self, step: int, sub_batches: range) -> list[SubBatch]:
        count = self.most_channels
        if self.config.mode == "hcs":
            count = int(generator(self.samples.seed, Stream.STEP, step).integers(1, count + 1))
        return [self._read(number, count) for number in sub_batches]

    def canvas(self, parts: Sequence[SubBatch]) -> tuple[Tensor, list[Oversized]]:
        return pad_and_stack([image for part in parts for image in part.images], self.view_size)

    def _read(self, number: int, count: int) -> SubBatch:
        samples, rng = self.samples.sub_batch(number)
        sources = np.array([sample.source for sample in samples])
        channels = self._draw_channels(rng, sources, count)
        read = (self.samples.read(*pair, self.view_size) for pair in zip(samples, channels.tolist(), strict=True))
        images, scaled = zip(*read, strict=True)
        return SubBatch(images, sources, channels, np.stack([each.zeros for each in scaled]), rng)

    def _draw_channels(self, rng: np.random.Generator, sources: np.ndarray, count: int) -> np.ndarray:
        """(n, count): a uniform subset of each image's channels, in their stored order."""
        available = np.array([len(self.samples.sources[source].channel_names) for source in sources])
        keys = rng.random((len(sources), available.max())) + (np.arange(available.max()) >= available[:, None])
        return np.sort(keys.argsort()[:, :count])
