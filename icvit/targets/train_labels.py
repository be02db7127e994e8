"""A source's training examples: images with their truth, looked up by where a sample is stored."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from icvit.data.images import fit_square
from icvit.data.loader import TrainingSamples
from icvit.data.order import SampleAddress
from icvit.data.scaling import Scaled
from icvit.data.shards import Source

if TYPE_CHECKING:
    from icvit.targets.base import Target


class Example(NamedTuple):
    planes: np.ndarray  # (C, H, W), standardised
    scaled: Scaled
    truth: np.ndarray


class TrainLabels:
    """Whole images."""

    pixel_sizes: dict[str, list[float]] | None = None  # as in a `TrainedSource`

    def __init__(self, source: Source, rows: pa.Table, target: "Target") -> None:
        self.classes, self.span = target.names(rows, source), target.span(source)
        self.targets = target.read(rows, self.classes, source.name)
        self.starts = np.cumsum([0, *(shard.samples for shard in source.manifest.shards)])
        self.row_at = np.zeros(self.starts[-1], np.int64)
        self.row_at[self.starts[rows["shard"].to_numpy()] + rows["slot"].to_numpy()] = np.arange(len(rows))

    def check(self, size: int) -> None:
        """Refuse images that a model with an input of this `size` cannot be trained on."""

    def example(
        self,
        samples: TrainingSamples,
        sample: SampleAddress,
        channels: Sequence[int],
        size: int,
        rng: np.random.Generator,
    ) -> Example:
        """For a model whose input is `size` pixels a side."""
        truth = self.targets[self.row_at[self.starts[sample.shard] + sample.slot]]
        if self.span is None:
            return Example(*samples.read(sample, channels, size), truth)
        planes = samples.pixels(sample, channels)
        scaled = samples.scale(planes, sample.source, channels)
        return Example(
            fit_square(torch.from_numpy(planes)[None], size, "pad", "bicubic", self.span)[0].numpy(), scaled, truth
        )
