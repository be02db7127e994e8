"""The element-wise work between a block's matrix products, one pass over memory each.

Inductor cannot fuse these: drop path gives neighbouring operations different rows, and a bias's gradient sums over rows
while LayerNorm sums along them. An argument that is None turns its part of a kernel off.
"""

from typing import Any

import triton
import triton.language as tl


@triton.jit
def _branch_rows(slots: tl.tensor, rows: tl.tensor, per_image: tl.tensor, valid: tl.tensor) -> Any:
    """Where these rows lie in a branch that leaves images out, and whether they are in it."""
    if slots is not None:
        slot = tl.load(slots + rows // per_image, valid, other=-1)
        rows = slot * per_image + rows % per_image
        valid = slot >= 0
    return rows, valid


@triton.jit
def _factor(factors: tl.tensor, scale: tl.tensor, rows: tl.tensor, per_image: tl.tensor, valid: tl.tensor) -> Any:
    factor = tl.where(valid, scale, 0.0)
    if factors is not None:
        factor = factor * tl.load(factors + rows // per_image, valid, other=0.0)
    return factor


@triton.jit(do_not_specialize=["count", "per_image"])
def add_and_normalize(
    tokens: tl.tensor,
    branch: tl.tensor,
    bias: tl.tensor,
    branch_slots: tl.tensor,
    factors: tl.tensor,
    scale: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    inverse_std: tl.tensor,
    normed_slots: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    per_image: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """summed = tokens + scale * factor * (branch + bias), and normed = LayerNorm(summed) without weight or bias."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    valid, inside = rows < count, columns < WIDTH
    x = tl.load(tokens + rows * WIDTH + columns, valid & inside, other=0.0).to(tl.float32)
    if branch is not None:
        places, taken = _branch_rows(branch_slots, rows, per_image, valid)
        update = tl.load(branch + places * WIDTH + columns, taken & inside, other=0.0).to(tl.float32)
        x += _factor(factors, scale, rows, per_image, taken) * (update + tl.load(bias + columns, inside, other=0.0))
        tl.store(summed + rows * WIDTH + columns, x, valid & inside)
    if normed is not None:
        places, taken = _branch_rows(normed_slots, rows, per_image, valid)
        centred = tl.where(inside, x - tl.sum(x, axis=1)[:, None] / WIDTH, 0.0)
        inverse = tl.rsqrt(tl.sum(centred * centred, axis=1)[:, None] / WIDTH + eps)
        tl.store(normed + places * WIDTH + columns, centred * inverse, taken & inside)
        tl.store(inverse_std + places, inverse, taken)


@triton.jit(do_not_specialize=["count", "per_image"])
def add_and_normalize_backward(
    summed_grad: tl.tensor,
    normed_grad: tl.tensor,
    normed: tl.tensor,
    inverse_std: tl.tensor,
    normed_slots: tl.tensor,
    tokens_grad: tl.tensor,
    branch_grad: tl.tensor,
    bias_grads: tl.tensor,
    branch_slots: tl.tensor,
    factors: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    per_image: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Each program takes TILES * ROWS rows, and writes their part of the bias's gradient to a row of `bias_grads`."""
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    inside, total = columns < WIDTH, tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(TILES):
        rows = ((program * TILES + tile) * ROWS + tl.arange(0, ROWS))[:, None]
        valid = rows < count
        grad = tl.load(summed_grad + rows * WIDTH + columns, valid & inside, other=0.0).to(tl.float32)
        if normed is not None:
            places, taken = _branch_rows(normed_slots, rows, per_image, valid)
            y = tl.load(normed + places * WIDTH + columns, taken & inside, other=0.0).to(tl.float32)
            dy = tl.load(normed_grad + places * WIDTH + columns, taken & inside, other=0.0).to(tl.float32)
            along = (tl.sum(dy, axis=1)[:, None] + y * tl.sum(dy * y, axis=1)[:, None]) / WIDTH
            grad += (dy - along) * tl.load(inverse_std + places, taken, other=0.0)
            tl.store(tokens_grad + rows * WIDTH + columns, grad, valid & inside)
        if branch_grad is not None:
            places, taken = _branch_rows(branch_slots, rows, per_image, valid)
            grad *= _factor(factors, scale, rows, per_image, taken)
            tl.store(branch_grad + places * WIDTH + columns, grad, taken & inside)
            total += grad
    if branch_grad is not None:
        tl.store(bias_grads + program * WIDTH + columns, tl.sum(total, axis=0)[None, :], inside)


@triton.jit(do_not_specialize=["count"])
def linear_output_backward(
    grad: tl.tensor,
    before_gelu: tl.tensor,
    outputs_grad: tl.tensor,
    bias_grads: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Takes `grad` back through a GELU into WIDTH of the STRIDE columns of `outputs_grad`, and sums it for the bias."""
    program, columns = tl.program_id(0).to(tl.int64), (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside, total = columns < WIDTH, tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(TILES):
        rows = ((program * TILES + tile) * ROWS + tl.arange(0, ROWS))[:, None]
        valid = (rows < count) & inside
        values = tl.load(grad + rows * WIDTH + columns, valid, other=0.0).to(tl.float32)
        if before_gelu is not None:
            x = tl.load(before_gelu + rows * WIDTH + columns, valid, other=0.0).to(tl.float32)
            values *= 0.5 + 0.5 * tl.erf(x * 0.7071067812) + x * 0.3989422804 * tl.exp(-0.5 * x * x)  # cdf + x pdf
        tl.store(outputs_grad + rows * STRIDE + columns, values, valid)
        total += values
    tl.store(bias_grads + program * STRIDE + columns, tl.sum(total, axis=0)[None, :], inside)
