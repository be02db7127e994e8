"""Heads: from an encoder's output to the logits of every source's classes, or to its numbers."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icvit.errors import require
from icvit.hardware import widen
from icvit.models.config import ViTConfig
from icvit.models.pooling import Pooled, PoolingConfig, build_pooling
from icvit.ranges import Positive


@dataclass
class ClassifierConfig:
    kind: Literal["linear", "mlp", "proxy"] = "linear"  # proxy classifies by the nearest learned vector
    temperature: Positive | None = None  # divides the logits; null is 0.07 for proxies, and else 1
    project: bool = False  # a linear map before the proxies
    multi_label: bool | None = None  # null: if any label lists several classes, joined by `;`
    target: str | None = None  # number, raster, or a target of your own; null follows the shards

    def __post_init__(self) -> None:
        require(
            not ((self.multi_label or self.target) and self.kind == "proxy"),
            "classifier.kind=proxy takes one label an image.",
        )


def proxy_logits(features: Tensor, proxies: Tensor, temperature: float) -> Tensor:
    """-|z - p|^2 / T between unit vectors, less a constant: (n, D), (classes, D) -> (n, classes)."""
    with torch.autocast(features.device.type, enabled=False):
        return 2 / temperature * F.normalize(widen(features), dim=-1) @ F.normalize(proxies, dim=-1).T


class Head(nn.Module):
    """What a target puts on an encoder."""

    reads_patches = False  # whatever the pooling's settings

    def __init__(self, vit: ViTConfig, outputs: int, channels: int, config: ClassifierConfig) -> None:
        """The model's channel ids run up to `channels`."""
        super().__init__()

    @staticmethod
    def pooling(vit: ViTConfig, config: PoolingConfig) -> nn.Module:
        """The module that makes `Pooled` of the tokens."""
        return build_pooling(vit.width, vit.heads, config)

    def forward(self, pooled: Pooled, images: Tensor, ids: Tensor) -> Tensor:
        """(B, outputs, ...), for `images` (B, C, H, W) with the channel `ids` (C,)."""
        raise NotImplementedError


class Classifier(Head):
    def __init__(self, vit: ViTConfig, classes: int, channels: int, config: ClassifierConfig) -> None:
        super().__init__(vit, classes, channels, config)
        width = vit.width
        self.temperature = config.temperature or (0.07 if config.kind == "proxy" else 1.0)
        self.proxies = nn.Parameter(torch.randn(classes, width) / 8) if config.kind == "proxy" else None
        self.layers = nn.Sequential()
        if config.kind == "mlp":
            self.layers.extend([nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, classes)])
        elif config.kind == "linear" or config.project:
            self.layers.append(nn.Linear(width, classes if config.kind == "linear" else width))

    def forward(self, pooled: Pooled, images: Tensor, ids: Tensor) -> Tensor:
        outputs = widen(self.layers(pooled.feature))
        return (
            outputs / self.temperature
            if self.proxies is None
            else proxy_logits(outputs, self.proxies, self.temperature)
        )


class Regressor(Classifier):
    """It learns standardised numbers, and gives them in their own units."""

    mean: Tensor
    std: Tensor

    def __init__(self, vit: ViTConfig, outputs: int, channels: int, config: ClassifierConfig) -> None:
        super().__init__(vit, outputs, channels, config)
        self.register_buffer("mean", torch.zeros(outputs))
        self.register_buffer("std", torch.ones(outputs))

    def forward(self, pooled: Pooled, images: Tensor, ids: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):  # bf16 would round a prediction to three digits
            standard = super().forward(Pooled(widen(pooled.feature)), images, ids)
        return self.mean + self.std * standard
