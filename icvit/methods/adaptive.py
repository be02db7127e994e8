"""Defaults that follow the data and the budget.

Each rule joins what learned best in short runs on small images (docs/results.md) to DINOv2's setting, which it gives
for long runs on large ones. Nothing between the two ends has been measured.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from icvit import config as configs
from icvit.data.shards import Source
from icvit.methods.config import MethodConfig
from icvit.training.config import TrainingConfig
from icvit.training.request import RunRequest

Values = dict[str, Any]  # by dotted key

PATCH_SIZES, LEAST_GRID = (16, 8, 4), 8
LEAST_WARMUP_STEPS = 50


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


def warmup(steps: int) -> float:
    return round(float(np.clip(LEAST_WARMUP_STEPS / steps, 0.1, 0.3)), 4)


def shape_model(config: MethodConfig, settings: configs.Settings, request: RunRequest[Any]) -> Values:
    """With --weights the architecture comes from them, and so do the input size and scaling unless they are set.

    Without, and for other projects' weights, which saw other images, those follow the data.
    """
    start = request.start and request.start.description
    if start:
        side = config.model.image_size if "model.image_size" in settings else start.backbone.image_size
        config.model = configs.restore(type(config.model), asdict(start.backbone) | {"image_size": side})
    if start and start.sources:
        if "data.normalize" not in settings:
            config.data.normalize = start.normalize
        return {}
    size = config.model.image_size if "model.image_size" in settings else None
    patch_size = config.model.patch_size if start or "model.patch_size" in settings else None
    shape = input_shape(request.sources, config.max_image_size, size, patch_size, config.data.fit == "pad")
    return adapt(config, settings, {key: value for key, value in shape.items() if not (start and "patch" in key)})


def adapt(config: TrainingConfig, settings: configs.Settings, values: Values) -> Values:
    """Set those `values` that no preset, file or pair has, and return them."""
    unset = {key: value for key, value in values.items() if config.adapt and key not in settings}
    for key, value in unset.items():
        section, _, name = key.rpartition(".")
        setattr(getattr(config, section) if section else config, name, value)
    return unset
