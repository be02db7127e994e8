"""The finetuned model: a ViT over all channels, as an MC-ViT, a DC-ViT or one of the baselines."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from icvit.errors import require
from icvit.models.attention import Across
from icvit.models.block import output_of
from icvit.models.classifier import Classifier, ClassifierConfig, Head
from icvit.models.config import ViTConfig
from icvit.models.fusion import FUSIONS
from icvit.models.pooling import Pooled, PoolingConfig, Tokens
from icvit.models.vit import INIT_STD, KeptPaths, ViT, init_linear_layers, learned_tokens
from icvit.ranges import Natural


@dataclass
class EncoderConfig:
    dsa: bool = False  # DC-ViT's decoupled self-attention, in place of joint attention over all channels' tokens
    layers: list[int] | None = None  # blocks that attend across channels, from 1; null is 1/3, 1/2, 2/3 of the depth
    alpha: float = 0.1  # their starting share of attention across channels
    alpha_per_source: bool = False  # each source learns its own alpha
    fusion: Literal["none", "early", "depthwise", "template-mixing", "hypernet"] = "none"  # the baselines
    channel_init: Literal["normal", "orthonormal"] = "normal"  # how the channel embeddings start
    share_channels: bool = False  # channels of the same name in different sources have one embedding
    memory_tokens: Natural = 0  # ChaMAEViT's learned tokens, which are never masked

    def __post_init__(self) -> None:
        require(
            self.fusion == "none" or not self.dsa,
            f"encoder.fusion={self.fusion} merges the channels before the first block, so it has no DC-ViT form.",
        )

    def crossing_layers(self, depth: int) -> list[int]:
        layers = (
            {max(1, round(depth * share)) for share in (1 / 3, 1 / 2, 2 / 3)} if self.layers is None else self.layers
        )
        require(all(1 <= layer <= depth for layer in layers), f"encoder.layers counts from 1 to {depth}, got {layers}.")
        return sorted(layers) if self.dsa else []


@dataclass
class ChannelViTConfig:
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    pooling: PoolingConfig = field(default_factory=PoolingConfig)
    classifier: ClassifierConfig = field(default_factory=ClassifierConfig)


class Visible(NamedTuple):
    """The patches that masking leaves to the encoder. Every image has equally many."""

    channels: Tensor  # (c,), places among the batch's channels
    positions: Tensor  # (B, c, n), or (B, 1, n) where the channels share their mask


class ChannelViT(nn.Module):
    """Channels are told apart by id, never by their place, so any subset in any order may be given."""

    def __init__(
        self,
        vit: ViTConfig,
        config: ChannelViTConfig,
        channels: Sequence[Sequence[str]],
        classes: Sequence[int],
        levels: int = 0,
        head: type[Head] = Classifier,
    ) -> None:
        """`channels` and `classes` hold each source's channel names and number of classes. A plane has `levels`."""
        super().__init__()
        self.config, encoder = config, config.encoder
        self.channel_ids = _number_channels(channels, encoder.share_channels)
        self.class_slices = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(classes)])]
        id_count = 1 + max(number for ids in self.channel_ids for number in ids.values())
        self.backbone = ViT(replace(vit, in_channels=1))
        self.leading = self.backbone.leading + encoder.memory_tokens  # tokens before the patches
        self.backbone.mask_token.requires_grad_(False)  # only pretraining uses it
        for layer in encoder.crossing_layers(vit.depth):
            alphas = torch.full((len(channels) if encoder.alpha_per_source else 1,), encoder.alpha)
            self.backbone.blocks.get_submodule(f"{layer - 1}.attn").alpha = nn.Parameter(alphas)
        if encoder.fusion == "none":
            table = torch.randn(id_count, vit.width) * INIT_STD
            self.channel_embed = nn.Parameter(table if encoder.channel_init == "normal" else nn.init.orthogonal_(table))
        else:
            self.backbone.add_module("patch_embed", FUSIONS[encoder.fusion](vit, id_count))
        self.memory_tokens = learned_tokens(1, 1, encoder.memory_tokens, vit.width) if encoder.memory_tokens else None
        self.pooling = head.pooling(vit, config.pooling)
        self.classifier = head(vit, sum(classes), id_count, config.classifier)
        self.reads_patches = head.reads_patches or config.pooling.reads_patches
        init_linear_layers(self.classifier)
        self.level_embed = learned_tokens(id_count, levels, vit.width) if levels else None

    def forward(self, images: Tensor, ids: Tensor, source: int, levels: Tensor | None = None) -> tuple[Pooled, Tensor]:
        """(B, C, H, W) with channel `ids` (C,) -> the feature, and the logits (B, that source's outputs, ...)."""
        patches = self.embed(images, ids, source, levels)
        return self._classify(self.encode(patches, source, self.reads_patches), images, ids, source)

    def logits_on_subsets(
        self, images: Tensor, ids: Tensor, source: int, subsets: Sequence[Sequence[int]], levels: Tensor | None = None
    ) -> Tensor:
        """(B, C, H, W) -> (B, subsets, classes). A DC-ViT's first blocks see each channel alone, so they run once."""
        encoder, blocks = self.config.encoder, list(self.backbone.blocks)
        if not encoder.dsa:
            each = [self(images[:, s], ids[list(s)], source, None if levels is None else levels[:, s]) for s in subsets]
            return torch.stack([logits for _, logits in each], dim=1)
        shared = self._sequences(self.embed(images, ids, source, levels))
        alone = min(encoder.crossing_layers(len(blocks)), default=len(blocks) + 1) - 1
        for block in blocks[:alone]:
            shared = output_of(block(shared))
        wanted, across = None if self.reads_patches else 1, self._across(source)
        logits = []
        for subset in map(list, subsets):
            tokens = self._split(self.backbone.encode(shared[:, subset], None, wanted, across, first=alone))
            logits.append(self._classify(tokens, images[:, subset], ids[subset], source)[1])
        return torch.stack(logits, dim=1)

    def _classify(self, tokens: Tokens, images: Tensor, ids: Tensor, source: int) -> tuple[Pooled, Tensor]:
        pooled = self.pooling(tokens)
        return pooled, self.classifier(pooled, images, ids)[:, self.class_slices[source]]

    def ids_of(self, source: int, names: Sequence[str]) -> Tensor:
        return torch.tensor([self.channel_ids[source][name] for name in names], device=self.backbone.cls_token.device)

    def embed(self, images: Tensor, ids: Tensor, source: int, levels: Tensor | None = None) -> Tensor:
        """What enters the blocks: (B, C, N, D); for a baseline, (B, 1, N, D)."""
        return self.add_levels(self.project(images, ids, source) + self.embeddings(images, ids), ids, levels)

    def add_levels(self, patches: Tensor, ids: Tensor, levels: Tensor | None) -> Tensor:
        """Tell each patch how bright its plane was, by a linear map for each channel of the `levels` (B, C, L)."""
        if self.level_embed is None:
            return patches
        assert levels is not None
        shifts = (levels[..., None].to(self.level_embed.dtype) * self.level_embed[ids]).sum(dim=2)[:, :, None]
        return patches + (shifts if self.config.encoder.fusion == "none" else shifts.sum(dim=1, keepdim=True))

    def project(self, images: Tensor, ids: Tensor, source: int) -> Tensor:
        """(B, C, H, W) -> (B, C, N, D); for a baseline, (B, 1, N, D)."""
        if self.config.encoder.fusion == "none":
            return self.backbone.patch_embed(images)
        return self.backbone.patch_embed(images, ids, images.shape[1] / len(self.channel_ids[source]))

    def embeddings(self, images: Tensor, ids: Tensor) -> Tensor:
        """What tells the patches of `images` their position and channel: (C, N, D); for a baseline, (N, D)."""
        positions = self.backbone.positions(*images.shape[-2:])
        return positions + self.channel_embed[ids, None] if self.config.encoder.fusion == "none" else positions

    def encode(
        self,
        patches: Tensor,
        source: int,
        read_patches: bool = True,
        visible: Visible | None = None,
        kept: KeptPaths | None = None,
    ) -> Tokens:
        """Run the blocks on the `visible` ones of the embedded patches (B, C, N, D)."""
        across, places = self._across(source), patches.shape[2]
        if visible is not None:
            patches = patches[:, visible.channels].take_along_dim(visible.positions[..., None], dim=2)
            if across and visible.positions.shape[1] > 1:
                first = torch.arange(self.leading, device=patches.device).expand(*patches.shape[:2], -1)
                positions = torch.cat([first, self.leading + visible.positions], dim=2)
                across = across._replace(positions=positions, length=self.leading + places)
        tokens = self.backbone.encode(self._sequences(patches), kept, None if read_patches else 1, across)
        return self._split(tokens, patches.shape[1])

    def _across(self, source: int) -> Across | None:
        return Across(source if self.config.encoder.alpha_per_source else 0) if self.config.encoder.dsa else None

    def _sequences(self, patches: Tensor) -> Tensor:
        """(B, C, N, D) -> (B, G, T, D)."""
        if not self.config.encoder.dsa:
            patches = rearrange(patches, "b c n d -> b 1 (c n) d")
        if self.memory_tokens is not None:
            patches = torch.cat([self.memory_tokens.expand(*patches.shape[:2], -1, -1), patches], dim=2)
        return self.backbone.prepend(patches)

    def _split(self, tokens: Tensor, channels: int = 1) -> Tokens:
        leading, patches = tokens[:, :, : self.leading], tokens[:, :, self.leading :]
        if not self.config.encoder.dsa:
            patches = patches[:, 0].unflatten(1, (channels, patches.shape[2] // channels))
        return Tokens(leading, patches)


def _number_channels(channels: Sequence[Sequence[str]], share: bool) -> list[dict[str, int]]:
    """Each source's channel name -> id."""
    ids: dict[tuple[int, str], int] = {}
    return [
        {name: ids.setdefault((0 if share else source, name), len(ids)) for name in names}
        for source, names in enumerate(channels)
    ]
