"""Defaults that follow the data and the budget.

Each rule joins what learned best in short runs on small images (docs/small-sets.md) to DINOv2's setting, which it gives
for long runs on large ones. Nothing between the two ends has been measured.
"""

from dataclasses import asdict
from typing import Any

import numpy as np

from icvit import config as configs
from icvit.data.sizes import input_shape
from icvit.methods.config import MethodConfig
from icvit.training.config import TrainingConfig
from icvit.training.request import RunRequest

Values = dict[str, Any]  # by dotted key

SHORT_RUN, LONG_RUN = 5_000, 100_000  # steps
LEAST_WARMUP_STEPS = 50


def warmup(steps: int) -> float:
    return round(float(np.clip(LEAST_WARMUP_STEPS / steps, 0.1, 0.3)), 4)


def by_length(config: TrainingConfig, short: float, long: float) -> float:
    """Between the values for a short and for a long run, by the logarithm of its steps."""
    return round(float(np.interp(np.log(max(1, config.steps or 0)), np.log([SHORT_RUN, LONG_RUN]), [short, long])), 4)


def rates(config: MethodConfig, continued: bool) -> Values:
    """The learning rates of pretraining, for a config whose steps and model are known."""
    values = {"optimizer.warmup": warmup(max(1, config.steps or 0))}
    if continued:
        return values | {"optimizer.base_lr": 1.125e-3}
    # A step changes a layer's output in proportion to its width, so a narrow model needs larger ones.
    values["optimizer.base_lr"] = 4e-3 * float(np.clip(384 / config.model.width, 1, 3))
    return values | {
        "optimizer.layer_decay": by_length(config, 1, 0.9),
        "optimizer.patch_lr": by_length(config, 1, 0.2),
    }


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
