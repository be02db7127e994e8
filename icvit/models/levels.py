"""How bright a plane was, as frozen features."""

import math

import torch
from torch import Tensor

HIGHEST_FREQUENCY = 1.5  # in radians for a factor of e; planes 8 times apart are as unlike as any


def level_features(levels: Tensor, width: int) -> Tensor:
    """(..., L) -> (..., width): sinusoids of each level in turn, at evenly rising frequencies.

    A few bare numbers would be lost among a token's hundreds. These have a token's norm, so they weigh as much in a
    cosine, which then depends only on the ratio of two brightnesses.
    """
    pairs, count = torch.arange(width, device=levels.device) // 2, levels.shape[-1]
    frequencies = (pairs // count + 1) * (HIGHEST_FREQUENCY / math.ceil(width / 2 / count))
    phases = torch.arange(width, device=levels.device) % 2 * (math.pi / 2)
    return math.sqrt(2) * torch.sin(levels[..., pairs % count] * frequencies + phases)
