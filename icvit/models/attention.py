"""Multi-head attention, and the one place that picks its kernel."""

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

MAX_PLAIN_KEYS = 512  # on a CPU; beyond it the attention matrices take too much memory


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q k / sqrt(d)) v: (B, H, Q, d), (B, H, T, d), (B, H, T, d) -> (B, H, Q, d)."""
    if q.is_cpu and k.shape[-2] <= MAX_PLAIN_KEYS:  # there the fused kernel's bf16 backward is several times slower
        return ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(dim=-1) @ v
    return F.scaled_dot_product_attention(q, k, v)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def mix(self, tokens: Tensor, queries: int | None = None) -> Tensor:
        """Attention along T for the first `queries` tokens, before `proj`: (B, G, T, D) -> (B, G, Q, D)."""
        qkv = rearrange(self.qkv(tokens), "b g t (three h d) -> three (b g) h t d", three=3, h=self.heads)
        q, k, v = (qkv.contiguous() if qkv.is_cpu else qkv).unbind()
        return rearrange(attend(q[:, :, :queries], k, v), "(b g) h q d -> b g q (h d)", b=len(tokens))
