"""Defaults that follow the data and the budget.

Each rule joins what learned best in short runs on small images (docs/results.md) to DINOv2's setting, which it gives
for long runs on large ones. Nothing between the two ends has been measured.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from icvit.data.shards import Source
from icvit.methods.dino.config import PretrainConfig
from icvit.methods.supervised.config import FinetuneConfig

Values = dict[str, Any]  # by dotted key

PATCH_SIZES, LEAST_GRID = (16, 8, 4), 8
SMALL_IMAGE = 128  # below this side an image is one object, and blur or a tight crop leaves little of it
SHORT_RUN, LONG_RUN = 5_000, 100_000  # steps
LEAST_WARMUP_STEPS = 50
LEAST_FINETUNING_STEPS = 2_500  # a few hundred images are far from learned after the default epochs
LEAST_MIXED_PASSES = 75  # over the train rows; mixing slows learning, and pays only where rows get learned by heart
TEACHER_RENEWALS = 60  # the teacher averages the student over this part of a run


def typical_side(sources: Sequence[Source], long: bool) -> float:
    """The long or the short side of the median image's source."""
    sides = [math.sqrt(math.prod(map(max if long else min, s.manifest.height, s.manifest.width))) for s in sources]
    return float(np.quantile(sides, 0.5, weights=[max(1, s.count("train")) for s in sources], method="inverted_cdf"))


def input_shape(
    sources: Sequence[Source], largest: int, size: int | None, patch_size: int | None, pad: bool = True
) -> Values:
    """Images keep their own size up to `largest`, in whole patches. `size` and `patch_size` are given if fixed."""
    side = size or min(typical_side(sources, long=pad), largest)
    if patch_size is None:
        fitting = [patch for patch in PATCH_SIZES if not size or size % patch == 0] or list(PATCH_SIZES)
        patch_size = next((patch for patch in fitting if side >= (LEAST_GRID - 0.5) * patch), fitting[-1])
    return {"model.patch_size": patch_size, "model.image_size": size or max(2, round(side / patch_size)) * patch_size}


def pretraining(config: PretrainConfig, planes: int, continued: bool) -> Values:
    """For a config whose steps and model are known, on so many single-channel `planes`."""
    steps, model = max(1, config.steps or 0), config.model
    length = float(np.interp(math.log(steps), np.log([SHORT_RUN, LONG_RUN]), [0, 1]))

    def between(short: float, long: float) -> float:
        return round(short + length * (long - short), 4)

    # A prototype needs several planes to stand for, and many visits to find them.
    prototypes = 2 ** round(math.log2(np.clip(min(planes / 4, steps * config.batch_size / 64), 1024, 65536)))
    values: Values = {
        "head.prototypes": prototypes,
        "head.hidden": min(2048, prototypes // 2),
        "head.bottleneck": min(256, prototypes // 8),
        "teacher.momentum": (round(float(np.clip(1 - TEACHER_RENEWALS / steps, 0.95, 0.992)), 4), 1.0),
        "teacher.temperature": (between(0.03, 0.04), between(0.03, 0.07)),
        "drop_path": between(0, 0.1),
        "optimizer.warmup": _warmup(steps),
    }
    if continued:
        values["optimizer.base_lr"] = 1.125e-3
    else:
        # A step changes a layer's output in proportion to its width, so a narrow model needs larger ones.
        values["optimizer.base_lr"] = 4e-3 * float(np.clip(384 / model.width, 1, 3))
        values |= {"optimizer.layer_decay": between(1, 0.9), "optimizer.patch_lr": between(1, 0.2)}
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


def finetuning(config: FinetuneConfig, rows: int, pretrained: bool) -> Values:
    passes = (config.steps or 0) * config.batch_size / rows
    return {
        "mix.strength": 0.3 if passes >= LEAST_MIXED_PASSES else 0.0,
        "optimizer.base_lr": round(float(np.interp(config.model.width, [128, 384], [3e-3, 4e-4])), 5),
        "optimizer.layer_decay": 0.9 if pretrained else 1.0,
        "optimizer.warmup": _warmup(max(1, config.steps or 0)),
    }


def _warmup(steps: int) -> float:
    return round(float(np.clip(LEAST_WARMUP_STEPS / steps, 0.1, 0.3)), 4)
