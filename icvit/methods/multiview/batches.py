"""A random channel of each image, with the parameters of its views."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from icvit.data.augment.canvas import Oversized
from icvit.data.augment.drop_path import draw_kept, drop_rates
from icvit.data.augment.views import Views
from icvit.data.loader import TrainingSamples, concatenate
from icvit.distributed import BatchLayout
from icvit.methods.multiview.config import MultiViewConfig
from icvit.methods.planes import PlaneReader, SubBatch

MOST_ASPECT = 2  # a share of a longer strip would not fit in it, and every view would fall back on its centre


class MultiViewBatch(NamedTuple):
    planes: Tensor  # (B, C, H, W), standardised
    oversized: list[Oversized]
    views: Views
    directions: Tensor  # (sub-batches, d, M), for a loss that projects the embeddings
    kept: list[Tensor | None]


@dataclass
class MultiViewBatches:
    """Called with a step, gives this process's micro-batches."""

    samples: TrainingSamples
    layout: BatchLayout
    config: MultiViewConfig
    directions: int

    def __post_init__(self) -> None:
        self.read = PlaneReader(self.samples, self.config.channels, self.config.model.image_size)

    def __call__(self, step: int) -> list[MultiViewBatch]:
        return [self._micro_batch(self.read(step, numbers)) for numbers in self.layout.sub_batches(step)]

    def _micro_batch(self, parts: list[SubBatch]) -> MultiViewBatch:
        config, rngs = self.config, [part.rng for part in parts]
        rates = drop_rates(config.drop_path, config.model.depth, uniform=True)
        return MultiViewBatch(
            *self.read.canvas(parts),
            *concatenate([self._draw(part) for part in parts]),
            kept=draw_kept(rngs, self.layout.group_size * config.views.count, rates),
        )

    def _draw(self, part: SubBatch) -> tuple[Views, Tensor]:
        config = self.config
        views = part.views(config.views.area, [0] * config.views.count, config.augment, MOST_ASPECT)
        directions = part.rng.standard_normal((1, config.projector.width, self.directions), np.float32)
        return views, torch.from_numpy(directions)
