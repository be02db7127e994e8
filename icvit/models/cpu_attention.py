"""Attention over long sequences on a CPU, a few heads at a time, so that the logits stay in the cache.

These are custom operators so that the compiler calls them as they are, and does not unroll their loops.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

CHUNK_LOGITS = 2**22


@torch.library.custom_op("icvit::chunked_attention", mutates_args=())
def chunked_attention(q: Tensor, k: Tensor, v: Tensor, keep: bool) -> tuple[Tensor, Tensor]:
    """softmax(q k) v for (n, Q, d), (n, T, d), (n, T, d); and the softmax, if it is to be kept."""
    output, kept = _outputs(q, k, v, keep)
    for heads, logits in _chunks(q, k):
        torch.bmm(q[heads], k[heads].mT, out=logits)
        weights = torch.softmax(logits, dim=-1, out=kept[heads] if keep else logits)
        torch.bmm(weights, v[heads], out=output[heads])
    return output, kept


@torch.library.custom_op("icvit::chunked_attention_backward", mutates_args=())
def _gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = _like_inputs(grad, q, k, v, kept)
    for heads, buffer in _chunks(q, k):
        weights = kept[heads] if len(kept) else torch.bmm(q[heads], k[heads].mT, out=buffer).softmax(dim=-1)
        torch.bmm(weights.mT, grad[heads], out=dv[heads])
        torch.bmm(grad[heads], v[heads].mT, out=buffer)
        torch._softmax_backward_data(buffer, weights, -1, weights.dtype, grad_input=buffer)
        torch.bmm(buffer, k[heads], out=dq[heads])
        torch.bmm(buffer.mT, q[heads], out=dk[heads])
    return dq, dk, dv


def _chunks(q: Tensor, k: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Runs of heads, at least one for each thread, with a buffer (heads, Q, T) that they all reuse."""
    threads = torch.get_num_threads()
    size = min(len(q), threads * max(1, CHUNK_LOGITS // (threads * q.shape[1] * k.shape[1])))
    buffer = q.new_empty(size, q.shape[1], k.shape[1])
    for start in range(0, len(q), size):
        yield slice(start, start + size), buffer[: len(q) - start]


def _outputs(q: Tensor, k: Tensor, v: Tensor, keep: bool) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[0] if keep else 0, q.shape[1], k.shape[1])


def _like_inputs(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, bool], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3], output[1])


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *_gradients(grad.contiguous(), *ctx.saved_tensors), None


chunked_attention.register_fake(_outputs)
_gradients.register_fake(_like_inputs)
chunked_attention.register_autograd(_backward, setup_context=_save)
