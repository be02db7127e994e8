"""Drop path in DINOv2's fixed-count form. It is drawn with the batch, so it too follows from the seed and position."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def drop_rates(rate: float, depth: int, uniform: bool) -> list[float]:
    return [rate] * depth if uniform else np.linspace(0, rate, depth).tolist()


def draw_kept(rngs: Sequence[np.random.Generator], per_group: int, rates: Sequence[float]) -> list[Tensor | None]:
    """Per block, the images that take each of its two branches: (2, n), or None for all. One generator a group."""
    if not any(rates):
        return [None] * len(rates)
    shuffled = np.stack([rng.random((len(rates), 2, per_group)).argsort() for rng in rngs], axis=2)
    shuffled += per_group * np.arange(len(rngs))[:, None]  # (blocks, 2, groups, per_group)
    return [
        torch.from_numpy(np.sort(order[..., : max(1, int(per_group * (1 - rate)))].reshape(2, -1))) if rate else None
        for order, rate in zip(shuffled, rates, strict=True)
    ]
