"""Muon (Jordan et al.), scaled so that it shares AdamW's rate (Liu et al., arXiv 2502.16982).

It gives torch.optim.Muon's update without weight decay, and differs in two ways: matrices of one shape are
orthogonalised as a batch, and a step can be skipped on the device.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from icvit.training.parallel import placed_like, whole

MOMENTUM = 0.95
ROUNDS, COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, {})
        self.dtype = dtype  # of the matrix products

    @torch.no_grad()
    def step_if(self, applied: Tensor) -> None:
        by_shape = defaultdict(list)
        for group in self.param_groups:
            rate = group["lr"] * applied
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append((weight, rate))
        for shape, members in by_shape.items():
            # Only the products are batched: one matrix at a time stays in a CPU's cache.
            directions = torch.stack([whole(self._look_ahead(weight, applied)).to(self.dtype) for weight, _ in members])
            for (weight, rate), update in zip(members, orthogonalize(directions), strict=True):
                weight.addcmul_(placed_like(weight, update), rate, value=-0.2 * max(shape) ** 0.5)

    def _look_ahead(self, weight: Tensor, applied: Tensor) -> Tensor:
        """Nesterov's momentum. In a skipped step it stays as it is."""
        assert weight.grad is not None
        if not self.state[weight]:
            self.state[weight]["momentum"] = torch.zeros_like(weight)
        momentum = self.state[weight]["momentum"]
        gradient = torch.where(applied, weight.grad, momentum)
        return gradient.lerp_(momentum.lerp_(gradient, 1 - MOMENTUM), MOMENTUM)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Newton-Schulz iteration, which brings the singular values of (n, rows, columns) near one."""
    (a, b, c), tall = COEFFICIENTS, matrices.shape[1] > matrices.shape[2]
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(ROUNDS):
        gram = matrices.mT @ matrices if tall else matrices @ matrices.mT  # the smaller of the two
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        matrices = torch.baddbmm(matrices, *((matrices, factor) if tall else (factor, matrices)), beta=a)
    return matrices
