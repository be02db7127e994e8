"""The KoLeo regulariser of DINOv2, which pushes each feature away from its nearest neighbour."""

import torch
import torch.nn.functional as F
from torch import Tensor

from icvit.hardware import widen

EPS = 1e-8


def koleo(features: Tensor) -> Tensor:
    """-mean log(distance to the nearest other row): (..., n, D) -> (...)."""
    unit = F.normalize(widen(features), dim=-1, eps=EPS)
    with torch.no_grad(), torch.autocast(features.device.type, enabled=False):
        similarity = unit @ unit.mT
        similarity.diagonal(dim1=-2, dim2=-1).fill_(-2)
        nearest = similarity.argmax(dim=-1, keepdim=True)
    distance = torch.linalg.vector_norm(unit - unit.take_along_dim(nearest, dim=-2), dim=-1)
    return -(distance + EPS).log().mean(dim=-1)
