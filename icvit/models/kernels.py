"""The one function that picks the attention kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_PLAIN_KEYS = {"cpu": 512, "cuda": 32}  # up to here plain products beat the fused kernel
MAX_FUSED_BATCH = 65535  # a limit of CUDA's launch grid, which attention across channels would pass


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """softmax(q k / sqrt(d)) v over the `visible` keys: (B, H, Q, d), (B, H, T, d), (B, H, T, d) -> (B, H, Q, d)."""
    if visible is not None or k.shape[-2] <= MAX_PLAIN_KEYS[q.device.type] or q.shape[0] > MAX_FUSED_BATCH:
        logits = (q * q.shape[-1] ** -0.5) @ k.mT
        if visible is not None:  # finite, so that a row with no visible key is no NaN
            logits = logits.masked_fill(~visible, torch.finfo(logits.dtype).min)
        return logits.softmax(dim=-1) @ v
    return F.scaled_dot_product_attention(q, k, v)
