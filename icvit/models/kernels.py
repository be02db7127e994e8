"""Choosing the attention kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from icvit.errors import UserError, first_line, require
from icvit.hardware import AttentionKernel, widen
from icvit.models.cpu_attention import chunked_attention

MAX_PLAIN_KEYS = {"cpu": 256, "cuda": 32}  # up to here plain products are the fastest
MAX_SUMMED_KEYS = 18  # on a GPU, matrices this small would leave most of a product's tile empty
MAX_FUSED_BATCH = 65535  # a limit of CUDA's launch grid, which attention across channels would pass
CPU_KEPT_LOGITS = 2**26  # of a call are kept for the backward pass; more are computed again

_chosen: AttentionKernel = "auto"


def use_kernel(kernel: AttentionKernel, device: torch.device) -> None:
    """From now on in this process. A kernel that cannot run here is refused at once."""
    global _chosen
    if kernel == "xformers":
        require(device.type == "cuda", "attention=xformers needs a GPU. Use attention=auto.")
        try:
            _xformers(*torch.zeros(3, 1, 1, 8, 64, dtype=torch.float16, device=device))
        except (ImportError, AttributeError, RuntimeError) as error:
            raise UserError(
                f"attention=xformers cannot run ({first_line(error)}). It needs `pip install icvit[xformers]` "
                "and an mslk build for this torch and GPU. Or use attention=auto."
            ) from error
    _chosen = kernel


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """softmax(q k / sqrt(d)) v over the `visible` keys: (B, H, Q, d), (B, H, T, d), (B, H, T, d) -> (B, H, Q, d)."""
    kernel, scale = _pick(q, k, masked=visible is not None), q.shape[-1] ** -0.5
    if kernel == "products":
        return _weights((q * scale) @ k.mT, visible) @ v
    if kernel == "sums":  # the compiler fuses each product into its sum, so none is stored
        weights = _weights((widen(q)[..., None, :] * k[..., None, :, :]).sum(dim=-1) * scale, visible)
        return (weights[..., None] * v[..., None, :, :]).sum(dim=-2).to(v.dtype)
    if kernel == "xformers":
        return _xformers(q, k, v)
    if _chosen == "auto" and q.is_cpu and q.dtype == torch.bfloat16:  # torch's fused kernel takes twice as long
        keep = q.requires_grad and q.shape[:-1].numel() * k.shape[-2] <= CPU_KEPT_LOGITS
        return chunked_attention((q * scale).flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), keep)[0].view(q.shape)
    return F.scaled_dot_product_attention(q, k, v)


def _pick(q: Tensor, k: Tensor, masked: bool) -> AttentionKernel:
    keys = k.shape[-2]
    if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():  # torch 2.11 confuses the two
        return "products"
    sums_suit = _chosen == "auto" and q.is_cuda and torch.compiler.is_compiling()
    if keys <= MAX_SUMMED_KEYS and (sums_suit or _chosen == "sums"):
        return "sums"
    if masked or q.shape[0] > MAX_FUSED_BATCH:
        return "products"
    if _chosen not in ("auto", "sums"):
        return _chosen
    return "products" if (min(q.shape[-2], keys) if q.is_cpu else keys) <= MAX_PLAIN_KEYS[q.device.type] else "fused"


def _weights(logits: Tensor, visible: Tensor | None) -> Tensor:
    if visible is not None:  # finite, so that a row with no visible key is no NaN
        logits = logits.masked_fill(~visible, torch.finfo(logits.dtype).min)
    return logits.softmax(dim=-1)


def _xformers(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from xformers.ops import memory_efficient_attention

    return memory_efficient_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)
