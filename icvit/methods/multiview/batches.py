"""A random channel of each image, with the parameters of its views."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from icvit.data.augment.canvas import Oversized, pad_and_stack
from icvit.data.augment.drop_path import draw_kept, drop_rates
from icvit.data.augment.views import Views, draw_views
from icvit.data.loader import TrainingSamples, concatenate
from icvit.distributed import BatchLayout
from icvit.methods.multiview.config import MultiViewConfig


class MultiViewBatch(NamedTuple):
    planes: Tensor  # (B, 1, H, W), standardised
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

    def __call__(self, step: int) -> list[MultiViewBatch]:
        return list(map(self._micro_batch, self.layout.sub_batches(step)))

    def _micro_batch(self, sub_batches: range) -> MultiViewBatch:
        config, views, size = self.config, self.config.views, self.config.model.image_size
        images, rngs, parts = [], [], []
        for samples, rng in map(self.samples.sub_batch, sub_batches):
            channels = rng.integers([len(self.samples.sources[sample.source].channel_names) for sample in samples])
            read = (self.samples.read(sample, [n], size) for sample, n in zip(samples, channels.tolist(), strict=True))
            planes, scaled = zip(*read, strict=True)
            sizes, zeros = np.array([plane.shape[1:] for plane in planes]), np.stack([each.zeros for each in scaled])
            drawn = draw_views(rng, sizes, zeros, views.area, [0] * views.count, config.augment)
            directions = rng.standard_normal((1, config.projector.width, self.directions), np.float32)
            parts.append((drawn, torch.from_numpy(directions)))
            images += planes
            rngs.append(rng)
        rates = drop_rates(config.drop_path, config.model.depth, uniform=True)
        kept = draw_kept(rngs, self.layout.group_size * views.count, rates)
        return MultiViewBatch(*pad_and_stack(images, size), *concatenate(parts), kept=kept)
