"""Drop path. It is drawn with the batch, so it too follows from the seed and the position in the run."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def drop_rates(rate: float, depth: int, uniform: bool) -> list[float]:
    return [rate] * depth if uniform else np.linspace(0, rate, depth).tolist()


def draw_kept(rngs: Sequence[np.random.Generator], per_sub_batch: int, rates: Sequence[float]) -> list[Tensor | None]:
    """DINOv2's fixed-count form. Per block, the images (2, n) that take each branch, or None for all."""
    if not any(rates):
        return [None] * len(rates)
    shuffled = np.stack([rng.random((len(rates), 2, per_sub_batch)).argsort() for rng in rngs], axis=2)
    shuffled += per_sub_batch * np.arange(len(rngs))[:, None]  # (blocks, 2, sub-batches, per_sub_batch)
    return [
        torch.from_numpy(np.sort(order[..., : max(1, int(per_sub_batch * (1 - rate)))].reshape(2, -1)))
        if rate
        else None
        for order, rate in zip(shuffled, rates, strict=True)
    ]


def draw_factors(rng: np.random.Generator, images: int, rates: Sequence[float]) -> Tensor:
    """Drop path decided image by image, for batches of varying size: (images, blocks, 2), 0 or 1 / (1 - rate)."""
    survival = 1 - np.array(rates)[:, None]
    return torch.from_numpy((rng.random((images, len(rates), 2)) < survival) / survival)
