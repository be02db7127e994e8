"""Multi-head attention within groups of tokens and, for DC-ViT, across them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from icvit.compiler import compilable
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
        q, k, v = linear(self.qkv, tokens).chunk(3, dim=-1)
        return self.mix_projected(q, k, v, queries, across)

    def mix_projected(self, q: Tensor, k: Tensor, v: Tensor, queries: int | None, across: Across | None) -> Tensor:
        mixed = _along(self.heads, q[:, :, :queries], k, v)
        if self.alpha is None or across is None:
            return mixed
        if across.positions is None:
            q, k, v = (part[:, :, :queries] for part in (q, k, v))
        alpha = self.alpha[across.alpha_index]
        return _add_across(self.heads, mixed, alpha, (q, k, v), across.positions, across.length)


def _along(heads: int, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """Attention along the third axis: (B, G, Q, D), (B, G, T, D), (B, G, T, D) -> (B, G, Q, D)."""
    mixed = attend(_split_heads(q, heads), _split_heads(k, heads), _split_heads(v, heads), visible)
    return mixed.transpose(1, 2).reshape(q.shape)


def _split_heads(tokens: Tensor, heads: int) -> Tensor:
    """(B, G, T, D) -> (B * G, H, T, d)."""
    split = tokens.unflatten(-1, (heads, -1)).transpose(2, 3)
    return (split.contiguous() if split.is_cpu else split).flatten(0, 1)


@compilable(mixed=(0, 1, 2), qkv=(0, 1, 2), positions=(0, 1, 2))
def _add_across(
    heads: int, mixed: Tensor, alpha: Tensor, qkv: tuple[Tensor, Tensor, Tensor], positions: Tensor | None, length: int
) -> Tensor:
    """Decoupled self-attention: the same q, k and v serve both directions, which mix before the one projection."""
    if positions is None:
        other = _across(heads, *qkv)
    else:  # put the tokens back in their places, and attend at each over the channels that are visible there
        places, shape = positions[..., None].expand_as(qkv[0]), (*positions.shape[:2], length)
        q, k, v = (part.new_zeros(*shape, part.shape[-1]).scatter(2, places, part) for part in qkv)
        visible = positions.new_zeros(shape, dtype=torch.bool).scatter(2, positions, True)
        other = _across(heads, q, k, v, visible.mT.flatten(0, 1)[:, None, None]).gather(2, places)
    return mixed + alpha.to(mixed.dtype) * (other[:, :, : mixed.shape[2]] - mixed)


def _across(heads: int, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """Attention over the G tokens at each position."""
    return _along(heads, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), visible).transpose(1, 2)
