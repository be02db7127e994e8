"""Mixup (arXiv 1710.09412) and CutMix (arXiv 1905.04899): an image takes in part of another, and of its label."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from icvit.ranges import NonNegative, Share


@dataclass
class MixConfig:
    strength: NonNegative = 0.0  # the other image's share is the lesser side of Beta(x, x); 0 turns mixing off
    paste: Share = 0.5  # chance that a square of it is pasted in; otherwise the two are blended


class Mixes(NamedTuple):
    offsets: Tensor  # (B,): from an image to its partner; unlike places, these hold when sub-batches are joined
    shares: Tensor  # (B,): the partner's
    squares: Tensor  # (B, 3): top, left and side of what is pasted; a side of 0 blends

    @property
    def partners(self) -> Tensor:
        return torch.arange(len(self.offsets), device=self.offsets.device) + self.offsets


def draw_mixes(rng: np.random.Generator, count: int, size: int, config: MixConfig) -> Mixes:
    """For `count` images of one sub-batch and source, in which each is paired with the next."""
    shares, squares = np.zeros(count), np.zeros((count, 3), np.int64)
    if config.strength:
        shares = 0.5 - abs(rng.beta(config.strength, config.strength, count) - 0.5)
        pasted = rng.random(count) < config.paste
        sides = (np.sqrt(shares) * size).round().astype(np.int64) * pasted
        shares = np.where(pasted, (sides / size) ** 2, shares)
        squares = np.column_stack([*rng.integers(size - sides + 1, size=(2, count)), sides])
    places = np.arange(count)
    return Mixes(*map(torch.from_numpy, (np.roll(places, -1) - places, shares, squares)))


def mix(images: Tensor, drawn: Mixes) -> Tensor:
    """(B, C, S, S) -> the same."""
    offsets = torch.arange(images.shape[-1], device=images.device) - drawn.squares[:, :2, None]  # (B, 2, S)
    sides = drawn.squares[:, 2, None, None]
    rows, columns = ((offsets >= 0) & (offsets < sides)).unbind(dim=1)
    weights = torch.where(sides > 0, rows[:, :, None] & columns[:, None], drawn.shares.to(images.dtype)[:, None, None])
    return images.lerp(images[drawn.partners], weights[:, None])
