"""Multi-head attention within groups of tokens and, for DC-ViT, across them."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from icvit.models.kernels import attend
from icvit.models.linear import linear


class Across(NamedTuple):
    """What attention across channels needs to know about a batch."""

    alpha_index: int = 0
    positions: Tensor | None = None  # (B, G, T): each token's place, where channels were masked independently
    length: int = 0  # the number of places


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, qkv_bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=qkv_bias)
        self.proj = nn.Linear(width, width)
        self.alpha: nn.Parameter | None = None  # DC-ViT's share of attention across channels, if this block has any

    def mix(self, tokens: Tensor, queries: int | None = None, across: Across | None = None) -> Tensor:
        """The attention of the first `queries` tokens, before `proj`: (B, G, T, D) -> (B, G, Q, D)."""
        qkv = linear(self.qkv, tokens)
        q, k, v = self._split_heads(qkv)
        mixed = rearrange(attend(q[:, :, :queries], k, v), "(b g) h q d -> b g q (h d)", b=len(tokens))
        if self.alpha is None or across is None:
            return mixed
        # Decoupled self-attention: the same q, k and v serve both directions, which mix before the one projection.
        other = self._across_visible(qkv, across) if across.positions is not None else self._across(qkv[:, :, :queries])
        return mixed + self.alpha[across.alpha_index].to(mixed.dtype) * (other[:, :, :queries] - mixed)

    def _split_heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        qkv = rearrange(qkv, "b g t (three h d) -> three (b g) h t d", three=3, h=self.heads)
        return (qkv.contiguous() if qkv.is_cpu else qkv).unbind()

    def _across(self, qkv: Tensor, visible: Tensor | None = None) -> Tensor:
        """Attention over the G tokens at each position: (B, G, T, 3D) -> (B, G, T, D)."""
        keys = None if visible is None else rearrange(visible, "b g t -> (b t) 1 1 g")
        q, k, v = self._split_heads(qkv.transpose(1, 2))
        return rearrange(attend(q, k, v, keys), "(b t) h g d -> b g t (h d)", b=len(qkv))

    def _across_visible(self, qkv: Tensor, across: Across) -> Tensor:
        """Put the tokens back in their places, and attend at each over the channels that are visible there."""
        assert across.positions is not None
        places, shape = across.positions[..., None], (*qkv.shape[:2], across.length)
        grid = qkv.new_zeros(*shape, qkv.shape[-1]).scatter(2, places.expand_as(qkv), qkv)
        visible = torch.zeros(shape, dtype=torch.bool, device=qkv.device).scatter(2, across.positions, True)
        return self._across(grid, visible).gather(2, places.expand(-1, -1, -1, qkv.shape[-1] // 3))
