"""The projection head of DINO, iBOT and DINOv2."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icvit.compiler import compilable
from icvit.hardware import widen
from icvit.models.vit import init_linear_layers
from icvit.ranges import Several, Share


@dataclass
class HeadConfig:
    prototypes: Several = 65536  # the classes that student and teacher sort tokens into
    hidden: Several = 2048  # width of the head's MLP
    bottleneck: Several = 256  # width of its output, and of a prototype
    shared: bool = True  # one head for cls and patch tokens, or one each
    learn_gain: bool = True  # with a fixed gain the logits are cosines
    freeze: Share = 0.01  # share of the run during which the prototypes stay fixed

    def weights(self, width: int) -> int:
        """Of its matrices, on a backbone of this width."""
        return self.hidden * (width + self.hidden + self.bottleneck) + self.bottleneck * self.prototypes


class Projector(nn.Module):
    def __init__(self, width: int, config: HeadConfig) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(width, config.hidden),
            nn.GELU(),
            nn.Linear(config.hidden, config.hidden),
            nn.GELU(),
            nn.Linear(config.hidden, config.bottleneck),
        )
        init_linear_layers(self.mlp)

    def forward(self, features: Tensor) -> Tensor:
        """(n, D) -> (n, bottleneck), of length one."""
        return F.normalize(widen(self.mlp(features)), dim=-1)


class ProjectionHead(Projector):
    """Logits are `head(features) @ head.prototypes().T`. The loss forms them, a few rows at a time."""

    def __init__(self, width: int, config: HeadConfig) -> None:
        super().__init__(width, config)
        bound = config.bottleneck**-0.5
        self.directions = nn.Parameter(torch.empty(config.prototypes, config.bottleneck).uniform_(-bound, bound))
        self.gain = nn.Parameter(torch.ones(config.prototypes, 1), requires_grad=config.learn_gain)

    @compilable()
    def prototypes(self) -> Tensor:
        """(K, bottleneck), weight-normalised."""
        return self.directions * (self.gain / torch.linalg.vector_norm(self.directions, dim=1, keepdim=True))
