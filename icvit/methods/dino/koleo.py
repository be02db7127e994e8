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
        # Without products, which lose close neighbours in TF32.
        distances = torch.cdist(unit, unit, compute_mode="donot_use_mm_for_euclid_dist")
        distances.diagonal(dim1=-2, dim2=-1).fill_(torch.inf)
        nearest = distances.argmin(dim=-1, keepdim=True)
    distance = torch.linalg.vector_norm(unit - unit.take_along_dim(nearest, dim=-2), dim=-1)
    return -(distance + EPS).log().mean(dim=-1)
