"""From an encoder's tokens to one feature an image."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from icvit.hardware import widen
from icvit.models.kernels import attend
from icvit.models.vit import learned_tokens
from icvit.ranges import Count


@dataclass
class PoolingConfig:
    # cls: the cls token. dag: pool within each channel, then across. abmil: one attention pooling over all tokens.
    kind: Literal["cls", "dag", "abmil"] = "cls"
    hybrid: Literal["none", "gate", "add"] = "none"  # for cls: how ChaMAEViT fuses it with the patch tokens
    within: Literal["cls", "mean", "max", "abmil"] = "abmil"  # for dag
    across: Literal["mean", "max", "abmil"] = "max"  # for dag, and at each position for segmentation
    hidden: Count = 128  # of ABMIL
    gated: bool = False  # ABMIL with a sigmoid gate

    @property
    def reads_patches(self) -> bool:
        return {"cls": self.hybrid != "none", "dag": self.within != "cls", "abmil": True}[self.kind]


class Tokens(NamedTuple):
    """An encoder's output, after its final norm."""

    leading: Tensor  # (B, G, L, D): cls, registers and memory tokens; G is C for DC-ViT and else 1
    patches: Tensor  # (B, C, N, D); N is 0 where nothing reads them


class Pooled(NamedTuple):
    feature: Tensor  # (B, D)
    channel_weights: Tensor | None = None  # (B, C), summing to one
    positions: Tensor | None = None  # (B, N, D): a feature for each place, where the pooling keeps them apart


class Reduce(nn.Module):
    """(..., n, D) -> (..., D), by mean, by maximum, or by attention (ABMIL; Ilse et al., arXiv 1802.04712)."""

    def __init__(self, kind: str, width: int, config: PoolingConfig) -> None:
        super().__init__()
        self.kind = kind
        if kind == "abmil":
            self.hidden = nn.Linear(width, config.hidden)
            self.gate = nn.Linear(width, config.hidden) if config.gated else None
            self.score = nn.Linear(config.hidden, 1, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        if self.kind == "abmil":
            return (self.weights(tokens)[..., None] * tokens).sum(dim=-2)
        return tokens.mean(dim=-2) if self.kind == "mean" else tokens.amax(dim=-2)

    def weights(self, tokens: Tensor) -> Tensor:
        """(..., n): ABMIL's attention or, for the maximum, the share of features that each token supplies."""
        if self.kind == "max":
            wins = (tokens == tokens.amax(dim=-2, keepdim=True)).to(tokens.dtype)
            return (wins / wins.sum(dim=-2, keepdim=True)).mean(dim=-1)
        hidden = self.hidden(tokens).tanh()
        if self.gate is not None:
            hidden = hidden * self.gate(tokens).sigmoid()
        return widen(self.score(hidden)).squeeze(-1).softmax(dim=-1)


class DecoupledAggregation(nn.Module):
    """DC-ViT's DAG. No weight depends on C, so channels may be missing at test time."""

    def __init__(self, width: int, config: PoolingConfig) -> None:
        super().__init__()
        self.within = None if config.within == "cls" else Reduce(config.within, width, config)
        self.across = Reduce(config.across, width, config)

    def forward(self, tokens: Tokens) -> Pooled:
        channels = tokens.leading[:, :, 0] if self.within is None else self.within(tokens.patches)  # (B, C, D)
        return Pooled(self.across(channels), None if self.across.kind == "mean" else self.across.weights(channels))


class PositionPooling(nn.Module):
    """DAG's pooling across channels, at each position. The image's feature is their mean."""

    def __init__(self, width: int, config: PoolingConfig) -> None:
        super().__init__()
        self.across = Reduce(config.across, width, config)

    def forward(self, tokens: Tokens) -> Pooled:
        positions = self.across(tokens.patches.transpose(1, 2))
        return Pooled(positions.mean(dim=1), positions=positions)


class JointPooling(nn.Module):
    def __init__(self, width: int, config: PoolingConfig) -> None:
        super().__init__()
        self.reduce = Reduce("abmil", width, config)

    def forward(self, tokens: Tokens) -> Pooled:
        return Pooled(self.reduce(tokens.patches.flatten(1, 2)))


class ClsPooling(nn.Module):
    def forward(self, tokens: Tokens) -> Pooled:
        return Pooled(tokens.leading[:, :, 0].mean(dim=1))


class HybridFusion(ClsPooling):
    """ChaMAEViT's: a learned query reads the patch tokens, and gates the cls token or is added to it."""

    def __init__(self, width: int, heads: int, config: PoolingConfig) -> None:
        super().__init__()
        self.heads, self.gates = heads, config.hybrid == "gate"
        self.query = learned_tokens(1, 1, width)
        self.q, self.kv, self.out = nn.Linear(width, width), nn.Linear(width, 2 * width), nn.Linear(width, width)

    def forward(self, tokens: Tokens) -> Pooled:
        q = self.q(self.query).expand(len(tokens.patches), -1, -1)
        k, v = rearrange(self.kv(tokens.patches), "b c n (two h d) -> two b h (c n) d", two=2, h=self.heads)
        read = q[:, 0] + attend(rearrange(q, "b 1 (h d) -> b h 1 d", h=self.heads), k, v).flatten(1)
        summary, cls = read + self.out(read).relu(), super().forward(tokens).feature
        return Pooled(cls * torch.sigmoid(summary) if self.gates else cls + summary)


def build_pooling(width: int, heads: int, config: PoolingConfig) -> nn.Module:
    if config.kind == "cls":
        return ClsPooling() if config.hybrid == "none" else HybridFusion(width, heads, config)
    return DecoupledAggregation(width, config) if config.kind == "dag" else JointPooling(width, config)
