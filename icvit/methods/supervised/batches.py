"""Finetuning batches: labelled images, split by source, with the draws of channel sampling and masking.

What all images of a source share in a step (its channels, its kind of mask) is drawn from the step's number. What
differs between images is drawn within their sub-batch. Neither depends on how the batch is split over processes.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from icvit.data.augment.canvas import Oversized, pad_and_stack
from icvit.data.augment.distortions import Distortions, draw_distortions
from icvit.data.augment.drop_path import draw_factors
from icvit.data.augment.mixing import Mixes, draw_mixes
from icvit.data.augment.views import Views, draw_views
from icvit.data.images import fit_square
from icvit.data.loader import TrainingSamples, concatenate
from icvit.data.order import SampleAddress, Stream, generator
from icvit.distributed import BatchLayout
from icvit.methods.supervised.config import FinetuneConfig
from icvit.targets.train_labels import TrainLabels

LEVEL_DROPOUT = 0.3


class DiverseDraw(NamedTuple):
    """The random part of DCS. The rest depends on the model's weights."""

    anchor: Tensor  # (1,)
    size: int
    gumbel: Tensor  # (C,)


class Plan(NamedTuple):
    """What a source's images share in one step."""

    channels: np.ndarray  # those that are read
    diverse: DiverseDraw | None
    shown: np.ndarray  # places among the sampled channels that masking leaves
    shown_patches: int  # in each of those
    hides: bool


class SourceBatch(NamedTuple):
    source: int
    weight: Tensor  # of its mean loss in the micro-batch's
    step_hides: bool  # whether masking hides anything in this step, from any source on any process
    planes: Tensor  # (b, C, H, W), standardised
    oversized: list[Oversized]
    channels: Tensor  # (C,), places among the source's channels
    diverse: DiverseDraw | None
    shown: Tensor
    levels: Tensor  # (b, C, L): how bright each plane was
    targets: Tensor  # the truth, as the target reads it: (b,) for classes, (b, S, S) for label rasters
    views: Views
    distortions: Distortions
    path_factors: Tensor  # (b, blocks, 2)
    positions: Tensor  # (b, shown channels or 1, shown patches)
    mixes: Mixes


@dataclass
class SupervisedBatches:
    """Called with a step, gives this process's micro-batches. Each is a list with a part for every source in it."""

    samples: TrainingSamples
    labels: Sequence[TrainLabels]
    layout: BatchLayout
    config: FinetuneConfig
    drop_rates: list[float]

    def __post_init__(self) -> None:
        self.image_size = self.config.model.image_size
        self.patches = (self.image_size // self.config.model.patch_size) ** 2

    def __call__(self, step: int) -> list[list[SourceBatch]]:
        size = self.layout.batch_size
        totals = Counter(sample.source for sample in self.samples.order.between(step * size, (step + 1) * size))
        plans = {source: self.plan(step, source) for source in totals}
        micro_batches = self.layout.processes * self.layout.accumulate
        weights = {
            source: micro_batches / (total if self.config.loss.sources == "sum" else size)
            for source, total in totals.items()
        }
        return [self._micro_batch(sub_batches, plans, weights) for sub_batches in self.layout.sub_batches(step)]

    def plan(self, step: int, source: int) -> Plan:
        rng = generator(self.samples.seed, Stream.STEP, step, source)
        available = len(self.samples.sources[source].channel_names)
        count = available if self.config.sampling.kind == "none" else int(rng.integers(1, available + 1))
        channels, diverse = np.sort(rng.permutation(available)[:count]), None
        if self.config.sampling.kind == "dcs":
            channels = np.arange(available)
            diverse = DiverseDraw(
                torch.tensor([rng.integers(available)]), count, torch.from_numpy(rng.gumbel(size=available))
            )
        masking, shown, patches = self.config.masking, np.arange(count), self.patches
        if masking.enabled:
            draw = rng.random()
            if not masking.patch_chance <= draw < masking.patch_chance + masking.channel_chance:
                patches = max(1, int((1 - masking.ratio) * patches + 1e-9))
            if draw >= masking.patch_chance:
                shown = np.sort(rng.permutation(count)[rng.integers(count) :])
        return Plan(channels, diverse, shown, patches, len(shown) < count or patches < self.patches)

    def _micro_batch(self, sub_batches: range, plans: dict[int, Plan], weights: dict[int, float]) -> list[SourceBatch]:
        images: dict[int, list[np.ndarray]] = defaultdict(list)
        drawn = defaultdict(list)
        for number in sub_batches:
            samples, rng = self.samples.sub_batch(number)
            for source, same in itertools.groupby(sorted(samples), key=lambda sample: sample.source):
                planes, parameters = self._draw(rng, list(same), plans[source])
                images[source] += planes
                drawn[source].append(parameters)
        batches, step_hides = [], any(plan.hides for plan in plans.values())
        for source in sorted(images):
            plan, (canvas, oversized) = plans[source], pad_and_stack(images[source], self.image_size)
            weight = torch.tensor(weights[source] * len(images[source]), dtype=torch.float64)
            shared = torch.from_numpy(plan.channels), plan.diverse, torch.from_numpy(plan.shown)
            fields = source, weight, step_hides, canvas, oversized, *shared, *concatenate(drawn[source])
            batches.append(SourceBatch._make(fields))
        return batches

    def _draw(
        self, rng: np.random.Generator, samples: list[SampleAddress], plan: Plan
    ) -> tuple[Sequence[np.ndarray], tuple[Tensor, Tensor, Views, Distortions, Tensor, Tensor, Mixes]]:
        """The planes of one source's samples in a sub-batch, and the last seven fields of their `SourceBatch`."""
        labels, channels = self.labels[samples[0].source], plan.channels.tolist()
        read = (labels.example(self.samples, sample, channels, self.image_size, rng) for sample in samples)
        planes, scaled, truth = zip(*((self._padded(image), *rest) for image, *rest in read), strict=True)
        zeros, _, levels = map(np.stack, zip(*scaled, strict=True))
        if self.config.chooses_levels:
            levels *= rng.random((len(samples), 1, 1)) >= LEVEL_DROPOUT
        sizes = np.array([image.shape[1:] for image in planes])
        positions = np.broadcast_to(np.arange(self.patches), (len(samples), 1, self.patches))
        if plan.shown_patches < self.patches:
            keys = rng.random((len(samples), 1 if self.config.masking.shared else len(plan.shown), self.patches))
            positions = np.sort(keys.argsort()[..., : plan.shown_patches])
        return planes, (
            torch.from_numpy(levels),
            torch.from_numpy(np.stack(truth)),
            draw_views(
                rng,
                sizes,
                zeros,
                self.config.augment.area,
                [self.config.augment.blur],
                self.config.augment,
                1 if self.config.augment.area_of == "square" else np.inf,
            ),
            draw_distortions(rng, zeros, self.image_size, self.config.distort),
            draw_factors(rng, len(samples), self.drop_rates),
            torch.tensor(positions),
            draw_mixes(rng, len(samples), self.image_size, self.config.mix),
        )

    def _padded(self, image: np.ndarray) -> np.ndarray:
        """No larger than the smallest crop needs, so that a long strip does not become a huge square."""
        if self.config.data.fit != "pad" or image.shape[1] == image.shape[2]:
            return image
        side = round(self.image_size / math.sqrt(self.config.augment.area[0]))
        return fit_square(torch.from_numpy(image)[None], side, "pad", "bicubic")[0].numpy()
