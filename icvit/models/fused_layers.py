"""The Triton kernels as differentiable layers. Residual streams are float32, and branches have their weights' dtype."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

TILE_VALUES = 2048  # 16 for each thread of four warps
SUMMED_ROWS = 64  # that one program adds up for a bias's gradient
TILE_COLUMNS = 128  # where a kernel need not hold whole rows


class Paths(NamedTuple):
    """Drop path for one branch. By default every image takes it."""

    slots: Tensor | None = None  # (B,): each image's place among those that take the branch, or -1
    images: int | None = None  # how many take it
    factors: Tensor | None = None  # (B,): on each image's branch

    def scale(self) -> float:
        return 1.0 if self.slots is None or not self.images else len(self.slots) / self.images


class Residual(NamedTuple):
    """Tokens, and a branch that is yet to be added to them. The next LayerNorm's kernel adds it."""

    tokens: Tensor
    branch: Tensor | None = None
    bias: Tensor | None = None
    paths: Paths = Paths()


def add(residual: Residual) -> Tensor:
    return _AddAndNormalize.apply(*residual, None, 0.0, None)[0]


def add_and_normalize(residual: Residual, paths: Paths, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The sum, and its LayerNorm without weight or bias, for the images that take the next branch."""
    summed, normed = _AddAndNormalize.apply(*residual, paths, eps, dtype)
    return summed, normed


def linear_gelu(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _Linear.apply(inputs, weight, bias, 1, True)[0]


def linear_split(inputs: Tensor, weight: Tensor, bias: Tensor, parts: int) -> tuple[Tensor, ...]:
    outputs: tuple[Tensor, ...] = _Linear.apply(inputs, weight, bias, parts, False)
    return outputs


class _AddAndNormalize(torch.autograd.Function):
    """The backward pass needs only the normalised tokens, which the next product keeps anyway."""

    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        branch: Tensor | None,
        bias: Tensor | None,
        added: Paths,
        following: Paths | None,
        eps: float,
        dtype: torch.dtype | None,
    ) -> tuple[Tensor, Tensor | None]:
        from icvit.models import triton_kernels

        tokens, normed, inverse_std = tokens.contiguous(), None, None
        summed = None if branch is None else torch.empty_like(tokens)
        if following:
            normed = tokens.new_empty(following.images or len(tokens), *tokens.shape[1:], dtype=dtype)
            inverse_std = tokens.new_empty(normed.shape[:-1], dtype=torch.float32)
        ctx.sizes, ctx.slots = _row_sizes(tokens), following.slots if following else None
        ctx.added = added.slots, added.factors, added.scale()
        ctx.branch = None if branch is None else (branch.shape, branch.dtype)
        ctx.save_for_backward(normed, inverse_std)
        triton_kernels.add_and_normalize[(-(-ctx.sizes["count"] // ctx.sizes["ROWS"]),)](
            tokens, branch, bias, *ctx.added, summed, normed, inverse_std, ctx.slots, eps, **ctx.sizes
        )
        return tokens.view_as(tokens) if summed is None else summed, normed

    @staticmethod
    def backward(ctx: Any, summed_grad: Tensor, normed_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        from icvit.models import triton_kernels

        (normed, inverse_std), summed_grad = ctx.saved_tensors, summed_grad.contiguous()
        tiles, programs = _tiles(ctx.sizes["count"], ctx.sizes["ROWS"])
        tokens_grad = branch_grad = bias_grads = None
        if normed_grad is not None:
            tokens_grad, normed_grad = torch.empty_like(summed_grad), normed_grad.contiguous()
        if ctx.branch:
            branch_grad = summed_grad.new_empty(ctx.branch[0], dtype=ctx.branch[1])
            bias_grads = summed_grad.new_empty(programs, summed_grad.shape[-1])
        inputs = summed_grad, normed_grad, normed, inverse_std, ctx.slots
        triton_kernels.add_and_normalize_backward[(programs,)](
            *inputs, tokens_grad, branch_grad, bias_grads, *ctx.added, TILES=tiles, **ctx.sizes
        )
        bias_grad = None if bias_grads is None else bias_grads.sum(dim=0)
        return summed_grad if tokens_grad is None else tokens_grad, branch_grad, bias_grad, None, None, None, None


class _Linear(torch.autograd.Function):
    """A linear layer whose outputs are split, or go through a GELU. The bias's gradient costs no pass of its own."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, parts: int, gelu: bool) -> tuple[Tensor, ...]:
        outputs = F.linear(inputs, weight, bias.to(weight.dtype))
        ctx.save_for_backward(inputs, weight, outputs if gelu else None)
        return (F.gelu(outputs),) if gelu else outputs.chunk(parts, dim=-1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        from icvit.models import triton_kernels

        inputs, weight, before_gelu = ctx.saved_tensors
        count, width, rows = inputs.shape[:-1].numel(), grads[0].shape[-1], TILE_VALUES // TILE_COLUMNS
        tiles, programs = _tiles(count, rows)
        outputs_grad = inputs.new_empty(count, len(weight))
        bias_grads = inputs.new_empty(programs, len(weight), dtype=torch.float32)
        for grad, *parts in zip(grads, outputs_grad.split(width, dim=1), bias_grads.split(width, dim=1), strict=True):
            triton_kernels.linear_output_backward[programs, -(-width // TILE_COLUMNS)](
                grad.contiguous(), before_gelu, *parts, count, width, len(weight), TILE_COLUMNS, rows, tiles
            )
        weight_grad = outputs_grad.T @ inputs.flatten(0, -2) if ctx.needs_input_grad[1] else None
        return (outputs_grad @ weight).view(inputs.shape), weight_grad, bias_grads.sum(dim=0), None, None


def _row_sizes(tokens: Tensor) -> dict[str, int]:
    count, width = tokens.shape[:-1].numel(), tokens.shape[-1]
    columns = 1 << (width - 1).bit_length()
    rows = max(1, TILE_VALUES // columns)
    return {"count": count, "per_image": count // len(tokens), "WIDTH": width, "COLUMNS": columns, "ROWS": rows}


def _tiles(count: int, rows: int) -> tuple[int, int]:
    """The tiles of `rows` rows that a program takes, and the number of programs."""
    tiles = max(1, SUMMED_ROWS // rows)
    return tiles, -(-count // (tiles * rows))
