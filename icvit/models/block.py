"""The transformer block. Tokens are (B, G, T, D): G groups of T tokens an image, with attention along T.

A block whose attention owns an alpha attends along G too.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from icvit import compiler
from icvit.compiler import compilable
from icvit.hardware import matmul_dtype
from icvit.models import fused_layers
from icvit.models.attention import Across, Attention
from icvit.models.config import ViTConfig
from icvit.models.fused_layers import Paths, Residual
from icvit.models.linear import after_norm, folded, linear, scaled

# The tokens whose output is wanted: the first n of each group, or indices into the flattened (B, G, T).
Wanted = int | Tensor


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, tokens: Tensor, gain: Tensor | None) -> Tensor:
        if not torch.is_grad_enabled():
            return linear(self.fc2, linear(self.fc1, tokens, gelu=True), gain)
        # The GELU is cheap to repeat in the backward pass, and its output is a sixth of what a block would keep.
        hidden = self.fc1(tokens)
        if torch.compiler.is_compiling():  # it would repeat a product within the checkpoint too
            return linear(self.fc2, checkpoint(F.gelu, hidden, use_reentrant=False, preserve_rng_state=False), gain)
        weight, bias, gain = folded(self.fc2, hidden, gain)
        outputs = checkpoint(_after_gelu, hidden, weight, bias, use_reentrant=False, preserve_rng_state=False)
        return outputs if gain is None else outputs * gain


def _after_gelu(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(F.gelu(hidden), weight, bias)


class SwiGlu(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        hidden = (2 * hidden // 3 + 7) // 8 * 8  # as many weights as the plain MLP
        self.w12 = nn.Linear(width, 2 * hidden)
        self.w3 = nn.Linear(hidden, width)

    def forward(self, tokens: Tensor, gain: Tensor | None) -> Tensor:
        gate, value = linear(self.w12, tokens).chunk(2, dim=-1)
        return linear(self.w3, F.silu(gate) * value, gain)


class LayerScale(nn.Module):
    """Holds the gain of a branch's last layer, if it has one."""

    def __init__(self, width: int, start: float | None) -> None:
        super().__init__()
        self.gamma = None if start is None else nn.Parameter(torch.full((width,), start))


class Block(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        width, start = config.width, config.layerscale
        self.norm1 = nn.LayerNorm(width, eps=config.norm_eps)
        self.attn = Attention(width, config.heads, config.qkv_bias)
        self.ls1 = LayerScale(width, start)
        self.norm2 = nn.LayerNorm(width, eps=config.norm_eps)
        self.mlp = (SwiGlu if config.swiglu else Mlp)(width, config.mlp_ratio * width)
        self.ls2 = LayerScale(width, start)

    def forward(
        self,
        tokens: Tensor | Residual,
        kept: Tensor | None = None,
        wanted: Wanted | None = None,
        across: Across | None = None,
    ) -> Tensor | Residual:
        """(B, G, T, D) -> the same, or only the `wanted` tokens. Give the result to the next block or to `output_of`.

        `kept` is drop path, with a row for the attention branch and one for the MLP: either the indices (2, n) of the
        images that take the branch, or a factor (2, B) for every image.
        """
        if isinstance(tokens, Residual):
            return self._fused(tokens, kept, wanted, across)
        if compiler.is_enabled() and tokens.is_cuda and matmul_dtype(tokens) == torch.bfloat16:
            return self._fused(Residual(tokens), kept, wanted, across)
        return self._plain(tokens, kept, wanted, across)

    @compilable(tokens=(0, 1, 2), kept=(1,), wanted=(0,), across=(0, 1, 2))
    def _plain(self, tokens: Tensor, kept: Tensor | None, wanted: Wanted | None, across: Across | None) -> Tensor:
        first, second = (None, None) if kept is None else kept
        if wanted is None:
            tokens = _add_branch(tokens, lambda x: self._project(self.attn.mix(self.norm1(x), None, across)), first)
            return _add_branch(tokens, self._feed_forward, second)
        # All tokens give keys and values; only the wanted ones go through the projection and the MLP.
        mixed = self.attn.mix(self.norm1(tokens), wanted if isinstance(wanted, int) else None, across)
        first, second = (None if paths is None else pick(_factors(paths, tokens), wanted) for paths in (first, second))
        tokens = _add(pick(tokens, wanted), self._project(pick(mixed, wanted)), first)
        return _add(tokens, self._feed_forward(tokens), second)

    def _project(self, mixed: Tensor) -> Tensor:
        return linear(self.attn.proj, mixed, self.ls1.gamma)

    def _feed_forward(self, tokens: Tensor) -> Tensor:
        return self.mlp(self.norm2(tokens), self.ls2.gamma)

    def _fused(self, residual: Residual, kept: Tensor | None, wanted: Wanted | None, across: Across | None) -> Residual:
        """The same in Triton kernels, which take any shape without compiling again."""
        dtype, eps = matmul_dtype(residual.tokens), self.norm1.eps
        qkv, (projection, projection_bias), widening, (narrowing, narrowing_bias) = self._folded_layers(dtype)
        first, second = _paths(kept, residual.tokens, wanted)
        tokens, normed = fused_layers.add_and_normalize(residual, first if wanted is None else Paths(), eps, dtype)
        q, k, v = fused_layers.linear_split(normed, *qkv, 3)
        mixed = self.attn.mix_projected(q, k, v, wanted if isinstance(wanted, int) else None, across)
        if wanted is not None:
            tokens, mixed = pick(tokens, wanted), pick(mixed, wanted)
        residual = Residual(tokens, F.linear(mixed, projection), projection_bias, first)
        tokens, normed = fused_layers.add_and_normalize(residual, second, eps, dtype)
        if isinstance(self.mlp, Mlp):
            hidden = fused_layers.linear_gelu(normed, *widening)
        else:
            gate, value = fused_layers.linear_split(normed, *widening, 2)
            hidden = F.silu(gate) * value
        return Residual(tokens, F.linear(hidden, narrowing), narrowing_bias, second)

    @compilable()
    def _folded_layers(self, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
        """Each linear layer's weight and bias, with the LayerNorm before it or the LayerScale after it folded in."""
        widening, narrowing = self.mlp.children()
        layers = [
            after_norm(self.norm1, self.attn.qkv),
            scaled(self.attn.proj, self.ls1.gamma),
            after_norm(self.norm2, widening),
            scaled(narrowing, self.ls2.gamma),
        ]
        return [(weight.to(dtype), bias.clone()) for weight, bias in layers]  # FSDP frees a bias before it is added


def output_of(tokens: Tensor | Residual) -> Tensor:
    """The tokens that a block has returned."""
    return fused_layers.add(tokens) if isinstance(tokens, Residual) else tokens


def _paths(kept: Tensor | None, tokens: Tensor, wanted: Wanted | None) -> list[Paths]:
    """`kept` for the fused layers. They treat each token that is wanted by its index as an image."""
    if kept is None:
        return [Paths(), Paths()]
    if wanted is None and not kept.is_floating_point():
        places = torch.arange(kept.shape[1], device=kept.device).expand_as(kept)
        return [Paths(slots, kept.shape[1]) for slots in kept.new_full((2, len(tokens)), -1).scatter_(1, kept, places)]
    factors = [_factors(row, tokens) for row in kept]
    rows = [pick(each, wanted) if isinstance(wanted, Tensor) else each[:, 0, 0] for each in factors]
    return [Paths(factors=row.contiguous()) for row in rows]


def pick(tokens: Tensor, wanted: Wanted) -> Tensor:
    """(B, G, T, D) -> (B, G, wanted, D) for a count, (len(wanted), D) for indices."""
    return tokens[:, :, :wanted] if isinstance(wanted, int) else tokens.flatten(0, 2).index_select(0, wanted)


def _add_branch(tokens: Tensor, branch: Callable[[Tensor], Tensor], kept: Tensor | None) -> Tensor:
    """The residual sum. Given indices, the branch is not computed for dropped images, and is scaled up for the rest."""
    if kept is None or kept.is_floating_point():
        return _add(tokens, branch(tokens), None if kept is None else _factors(kept, tokens))
    update = branch(tokens.index_select(0, kept)).to(tokens.dtype)
    return _AddToRows.apply(tokens, kept, update)


class _AddToRows(torch.autograd.Function):
    """`index_add`, scaled to make up for the rows left out. torch's own would keep `update` for its backward pass."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, rows: Tensor, update: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return tokens.index_add(0, rows, update, alpha=len(tokens) / len(rows))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        (rows,) = ctx.saved_tensors
        return gradient, None, gradient.index_select(0, rows).mul_(len(gradient) / len(rows))


def _add(tokens: Tensor, update: Tensor, factors: Tensor | None) -> Tensor:
    return tokens + update if factors is None else tokens + factors * update


def _factors(kept: Tensor, tokens: Tensor) -> Tensor:
    """A row of `kept` as a factor for every token: (B, G, T, 1)."""
    if not kept.is_floating_point():
        kept = tokens.new_zeros(len(tokens)).index_fill(0, kept, len(tokens) / len(kept))
    return kept.to(tokens.dtype)[:, None, None, None].expand(*tokens.shape[:3], 1)
