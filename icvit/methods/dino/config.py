"""The settings of `method=dino`. The defaults are DINOv2 on a ViT-S/16."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np

from icvit.data.augment.views import AugmentConfig
from icvit.data.shards import Source
from icvit.errors import require
from icvit.methods.adaptive import Values, by_length, rates
from icvit.methods.dino.heads import HeadConfig
from icvit.methods.dino.masks import MaskConfig
from icvit.methods.pretraining import PretrainingConfig
from icvit.ranges import Areas, BelowOne, Natural, NonNegative, Positive, Share
from icvit.training.footprint import Footprint

GLOBAL_CROPS = 2
SMALL_IMAGE = 128  # below this side an image is one object, and blur or a tight crop leaves little of it
TEACHER_RENEWALS = 60  # the teacher averages the student over this part of a run


@dataclass
class CropConfig:
    global_area: Areas = (0.32, 1.0)  # their side is model.image_size
    local_count: Natural = 8  # small crops an image, which only the student sees
    local_size: int | None = None  # null is 3/7 of a global crop, in whole patches: 96 for 224
    local_area: Areas = (0.05, 0.32)  # their share of the image
    blur: tuple[Share, Share, Share] = (1.0, 0.1, 0.5)  # chance for the first global crop, the second, local ones


@dataclass
class LossConfig:
    cls: NonNegative = 1.0  # these three weigh the terms of the loss
    patch: NonNegative = 1.0  # 0 also turns masking off
    koleo: NonNegative = 0.1  # spreads the cls tokens of a sub-batch apart
    targets: Literal["sinkhorn", "centering"] = "sinkhorn"  # how the teacher is kept from favouring a few prototypes
    centre_momentum: Share = 0.9  # of the running mean that centering subtracts
    student_temperature: Positive = 0.1  # divides the student's logits


@dataclass
class TeacherConfig:
    momentum: tuple[Share, Share] = (0.992, 1.0)  # at the start and at the end
    temperature: tuple[Positive, Positive] = (0.04, 0.07)  # before and after its warm-up
    temperature_warmup: Share = 0.3  # share of the run


@dataclass
class PretrainConfig(PretrainingConfig):
    method: str = "dino"
    drop_path: BelowOne = 0.1  # the chance that an image skips a branch of a student's block
    drop_path_uniform: bool = True  # the same rate in every block, or rising from 0 to the rate
    head: HeadConfig = field(default_factory=HeadConfig)
    head_warmup: Share | None = None  # share of the run that trains only the new heads; null is 0.1 with --weights
    loss: LossConfig = field(default_factory=LossConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    crops: CropConfig = field(default_factory=CropConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    masks: MaskConfig = field(default_factory=MaskConfig)

    def resolve(self, train_rows: int) -> None:
        super().resolve(train_rows)
        side = self.model.grid(self.model.image_size, "model.image_size")  # only now is the weights' patch size known
        if self.crops.local_size is None:
            self.crops.local_size = max(1, round(side * 3 / 7)) * self.model.patch_size
        self.model.grid(self.crops.local_size, "crops.local_size")
        require(
            not self.loss.koleo or (self.group_size or 0) >= 2,
            "KoLeo needs a neighbour for every image. Use a batch_size and group_size of 2 or more, or loss.koleo=0.",
        )

    def head_weights(self) -> int:
        return self.head.weights(self.model.width)

    def footprint(self, sources: Sequence[Source]) -> Footprint:
        model, head, channels = self.model, self.head, self.channels.most(sources)
        sides = [model.image_size] * GLOBAL_CROPS + [self.crops.local_size or 0] * self.crops.local_count
        lengths = [1 + channels // model.in_channels * (side // model.patch_size) ** 2 for side in sides]
        weights = model.weights() + self.head_weights() * (1 if head.shared else 2)
        return Footprint(model, weights, lengths, channels * sum(side**2 for side in sides))

    def flop_per_image(self, channels: int) -> float:
        """Of the textbook step: the teacher's forward pass, and the student's forward and backward passes."""
        model, local_count = self.model, self.crops.local_count
        whole, local = (
            channels * (size // model.patch_size) ** 2 for size in (model.image_size, self.crops.local_size or 0)
        )
        masked = whole * self.masks.share * sum(self.masks.ratio) / 2 if self.loss.patch else 0
        row = 2 * self.head_weights()
        return 4 * GLOBAL_CROPS * (model.flop(1 + whole) + (1 + masked) * row) + 3 * local_count * (
            model.flop(1 + local) + row
        )


def adaptive_defaults(config: PretrainConfig, planes: int, continued: bool) -> Values:
    """For a config whose steps and model are known, on so many single-channel `planes`."""
    steps, model = max(1, config.steps or 0), config.model
    between = partial(by_length, config)
    # A prototype needs several planes to represent, and many visits to find them.
    prototypes = 2 ** round(math.log2(np.clip(min(planes / 4, steps * config.batch_size / 64), 1024, 65536)))
    values: Values = {
        "head.prototypes": prototypes,
        "head.hidden": min(2048, prototypes // 2),
        "head.bottleneck": min(256, prototypes // 8),
        "teacher.momentum": (round(float(np.clip(1 - TEACHER_RENEWALS / steps, 0.95, 0.992)), 4), 1.0),
        "teacher.temperature": (between(0.03, 0.04), between(0.03, 0.07)),
        "drop_path": between(0, 0.1),
    } | rates(config, continued)
    if model.image_size < SMALL_IMAGE:
        values |= {
            "crops.global_area": (0.4, 1.0),
            "crops.local_count": 2,
            "crops.local_size": math.ceil(model.image_size / model.patch_size / 2) * model.patch_size,
            "crops.local_area": (0.15, 0.5),
            "crops.blur": (0.0, 0.0, 0.0),
        }
        if continued:  # trained weights need no hard views to get started, and would unlearn an object's size
            values |= {
                "crops.global_area": (0.7, 1.0),
                "crops.local_area": (0.3, 0.45),
                "augment.aspect": (0.95, 1.05),
                "augment.contrast": 0.15,
                "augment.shift": 0.2,
            }
    return values
