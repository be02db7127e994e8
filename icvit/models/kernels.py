"""The one function that picks the attention kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from icvit.models.cpu_attention import chunked_attention

MAX_PLAIN_KEYS = {"cpu": 256, "cuda": 32}  # up to here plain products are the fastest
MAX_FUSED_BATCH = 65535  # a limit of CUDA's launch grid, which attention across channels would pass
CPU_KEPT_LOGITS = 2**26  # of a call are kept for the backward pass; more are computed again


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """softmax(q k / sqrt(d)) v over the `visible` keys: (B, H, Q, d), (B, H, T, d), (B, H, T, d) -> (B, H, Q, d)."""
    scale = q.shape[-1] ** -0.5
    short = (min(q.shape[-2], k.shape[-2]) if q.is_cpu else k.shape[-2]) <= MAX_PLAIN_KEYS[q.device.type]
    if visible is not None or short or torch.compiler.is_exporting() or q.shape[0] > MAX_FUSED_BATCH:
        logits = (q * scale) @ k.mT
        if visible is not None:  # finite, so that a row with no visible key is no NaN
            logits = logits.masked_fill(~visible, torch.finfo(logits.dtype).min)
        return logits.softmax(dim=-1) @ v
    if q.is_cpu and q.dtype == torch.bfloat16:  # here torch's fused kernel takes twice as long
        keep = q.requires_grad and q.shape[:-1].numel() * k.shape[-2] <= CPU_KEPT_LOGITS
        return chunked_attention((q * scale).flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), keep)[0].view(q.shape)
    return F.scaled_dot_product_attention(q, k, v)
