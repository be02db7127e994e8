"""The transformer block. Tokens are (B, G, T, D): G groups of T tokens an image, with attention along T."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icvit.hardware import compilable
from icvit.models.attention import Attention
from icvit.models.config import ViTConfig

# The tokens whose output is wanted: the first n of each group, or indices into the flattened (B, G, T).
Wanted = int | Tensor


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(tokens)))


class SwiGlu(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        hidden = (2 * hidden // 3 + 7) // 8 * 8  # as many weights as the plain MLP
        self.w12 = nn.Linear(width, 2 * hidden)
        self.w3 = nn.Linear(hidden, width)

    def forward(self, tokens: Tensor) -> Tensor:
        gate, value = self.w12(tokens).chunk(2, dim=-1)
        return self.w3(F.silu(gate) * value)


class LayerScale(nn.Module):
    def __init__(self, width: int, start: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), start))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens * self.gamma


class Block(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        width, start = config.width, config.layerscale
        self.norm1 = nn.LayerNorm(width, eps=config.norm_eps)
        self.attn = Attention(width, config.heads)
        self.ls1 = nn.Identity() if start is None else LayerScale(width, start)
        self.norm2 = nn.LayerNorm(width, eps=config.norm_eps)
        self.mlp = (SwiGlu if config.swiglu else Mlp)(width, config.mlp_ratio * width)
        self.ls2 = nn.Identity() if start is None else LayerScale(width, start)

    @compilable
    def forward(self, tokens: Tensor, kept: Tensor | None = None, wanted: Wanted | None = None) -> Tensor:
        """(B, G, T, D) -> the same, or only the `wanted` tokens.

        `kept` (2, n) is drop path: the images that take the attention branch, and those that take the MLP.
        """
        if wanted is not None:
            return self._forward_wanted(tokens, kept, wanted)
        tokens = _add_branch(tokens, self._attention_branch, None if kept is None else kept[0])
        return _add_branch(tokens, self._mlp_branch, None if kept is None else kept[1])

    def _attention_branch(self, tokens: Tensor) -> Tensor:
        return self.ls1(self.attn.proj(self.attn.mix(self.norm1(tokens))))

    def _mlp_branch(self, tokens: Tensor) -> Tensor:
        return self.ls2(self.mlp(self.norm2(tokens)))

    def _forward_wanted(self, tokens: Tensor, kept: Tensor | None, wanted: Wanted) -> Tensor:
        """All tokens give keys and values; only the wanted ones go through the projection and the MLP."""
        mixed = self.attn.mix(self.norm1(tokens), wanted if isinstance(wanted, int) else None)
        scales: list[Tensor] | list[float] = [1.0, 1.0]
        if kept is not None:  # few tokens are left, so dropped paths are zeroed here rather than skipped
            per_image = tokens.new_zeros(2, len(tokens)).scatter(1, kept, len(tokens) / kept.shape[1])
            scales = [pick(scale[:, None, None, None].expand(*tokens.shape[:3], 1), wanted) for scale in per_image]
        tokens = pick(tokens, wanted) + scales[0] * self.ls1(self.attn.proj(pick(mixed, wanted))).to(tokens.dtype)
        return tokens + scales[1] * self._mlp_branch(tokens).to(tokens.dtype)


def pick(tokens: Tensor, wanted: Wanted) -> Tensor:
    """(B, G, T, D) -> (B, G, wanted, D) for a count, (len(wanted), D) for indices."""
    return tokens[:, :, :wanted] if isinstance(wanted, int) else tokens.flatten(0, 2).index_select(0, wanted)


def _add_branch(tokens: Tensor, branch: Callable[[Tensor], Tensor], kept: Tensor | None) -> Tensor:
    """The residual sum. The branch is not computed for dropped images, and is scaled up for the others."""
    if kept is None:
        return tokens + branch(tokens)
    update = branch(tokens.index_select(0, kept)).to(tokens.dtype)
    return tokens.index_add(0, kept, update, alpha=len(tokens) / len(kept))
