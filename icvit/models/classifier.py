"""From a feature to the logits of every source's classes."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icvit.errors import require
from icvit.hardware import widen
from icvit.ranges import Positive


@dataclass
class ClassifierConfig:
    kind: Literal["linear", "mlp", "proxy"] = "linear"  # proxy classifies by the nearest learned vector
    temperature: Positive | None = None  # divides the logits; null is 0.07 for proxies, and else 1
    project: bool = False  # a linear map before the proxies
    multi_label: bool | None = None  # null: if any label lists several classes, joined by `;`
    target: str | None = None  # the name of a target of your own; null is classes

    def __post_init__(self) -> None:
        require(
            not ((self.multi_label or self.target) and self.kind == "proxy"),
            "classifier.kind=proxy takes one label an image.",
        )


def proxy_logits(features: Tensor, proxies: Tensor, temperature: float) -> Tensor:
    """-|z - p|^2 / T between unit vectors, less a constant: (n, D), (classes, D) -> (n, classes)."""
    with torch.autocast(features.device.type, enabled=False):
        return 2 / temperature * F.normalize(widen(features), dim=-1) @ F.normalize(proxies, dim=-1).T


class Classifier(nn.Module):
    def __init__(self, width: int, classes: int, config: ClassifierConfig) -> None:
        super().__init__()
        self.temperature = config.temperature or (0.07 if config.kind == "proxy" else 1.0)
        self.proxies = nn.Parameter(torch.randn(classes, width) / 8) if config.kind == "proxy" else None
        self.layers = nn.Sequential()
        if config.kind == "mlp":
            self.layers.extend([nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, classes)])
        elif config.kind == "linear" or config.project:
            self.layers.append(nn.Linear(width, classes if config.kind == "linear" else width))

    def forward(self, features: Tensor) -> Tensor:
        """(B, D) -> (B, classes)."""
        outputs = widen(self.layers(features))
        return (
            outputs / self.temperature
            if self.proxies is None
            else proxy_logits(outputs, self.proxies, self.temperature)
        )
