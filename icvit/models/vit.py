"""The backbone. Parameters are named as in DINO and DINOv2."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from icvit.compiler import compilable
from icvit.models.attention import Across
from icvit.models.block import Block, Wanted, output_of, pick
from icvit.models.config import ViTConfig

INIT_STD = 0.02

KeptPaths = Sequence[Tensor | None]  # per block, its `kept`


def init_linear_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=INIT_STD)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def learned_tokens(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * INIT_STD)


def patchify(images: Tensor, patch_size: int) -> Tensor:
    """(B, C, H, W) -> (B, C, N, P * P)."""
    squares = images.unflatten(3, (-1, patch_size)).unflatten(2, (-1, patch_size)).transpose(3, 4)  # (B, C, h, w, P, P)
    return squares.flatten(4).flatten(2, 3)


class PatchEmbed(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config = config
        self.proj = nn.Conv2d(config.in_channels, config.width, config.patch_size, stride=config.patch_size)

    def forward(self, images: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, N, D), each channel on its own; with early fusion, (B, 1, N, D)."""
        patches = patchify(images, self.config.patch_size)
        patches = patches.unflatten(1, (-1, self.config.in_channels)).transpose(2, 3).flatten(3)
        return F.linear(patches, self.proj.weight.flatten(1), self.proj.bias)  # the convolution, as one product


class ViT(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config = config
        self.leading = 1 + config.registers  # tokens before the patches
        self.patch_embed = PatchEmbed(config)
        self.cls_token = learned_tokens(1, 1, config.width)
        self.pos_embed = learned_tokens(1, 1 + (config.image_size // config.patch_size) ** 2, config.width)
        self.mask_token = nn.Parameter(torch.zeros(1, config.width))
        self.register_tokens = learned_tokens(1, config.registers, config.width) if config.registers else None
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.norm = nn.LayerNorm(config.width, eps=config.norm_eps)
        init_linear_layers(self)

    def forward(
        self, images: Tensor, mask: Tensor | None = None, kept: KeptPaths | None = None, wanted: Wanted | None = None
    ) -> Tensor:
        """All channels as one sequence: (B, C, H, W) -> (B, 1, T, D), or only the `wanted` tokens.

        Where `mask` (B, N) is true, every channel's patch is replaced by the mask token.
        """
        return self.encode(self._embed(images, mask, self.positions(*images.shape[-2:])), kept, wanted)

    @compilable(images=(0, 1), mask=(0,))
    def _embed(self, images: Tensor, mask: Tensor | None, positions: Tensor) -> Tensor:
        patches = self.patch_embed(images)
        if mask is not None:
            patches = torch.where(mask[:, None, :, None], self.mask_token, patches)
        return self.prepend((patches + positions).flatten(1, 2)[:, None])

    def encode(
        self,
        tokens: Tensor,
        kept: KeptPaths | None = None,
        wanted: Wanted | None = None,
        across: Across | None = None,
        first: int = 0,
    ) -> Tensor:
        """The blocks from `first` on, and the final norm. The last block leaves out tokens that are not wanted."""
        for block, paths in list(zip(self.blocks, kept or [None] * len(self.blocks), strict=True))[first:]:
            tokens = block(tokens, paths, wanted if block is self.blocks[-1] else None, across)
        return self.norm(output_of(tokens))

    def features(self, images: Tensor, blocks: int = 1, mean_patch: bool = False) -> Tensor:
        """Frozen features of each channel alone: (B, C, H, W) -> (B, C, F); with early fusion, (B, 1, F).

        F joins the cls tokens of the last `blocks` blocks and, if asked, the last block's mean patch token.
        """
        tokens = self.prepend(self.patch_embed(images) + self.positions(*images.shape[-2:]))
        parts = []
        for remaining, block in zip(range(len(self.blocks), 0, -1), self.blocks, strict=True):
            tokens = block(tokens, None, 1 if remaining == 1 and not mean_patch else None)
            if remaining <= blocks:
                tokens = output_of(tokens)
                parts.append(self.norm(pick(tokens, 1)).squeeze(2))
        if mean_patch:
            parts.append(self.norm(tokens[:, :, self.leading :]).mean(dim=2))
        return torch.cat(parts, dim=-1)

    def prepend(self, patches: Tensor) -> Tensor:
        """Put cls and the registers before each group's patches: (B, G, N, D) -> (B, G, T, D)."""
        leading = self.cls_token + self.pos_embed[:, :1]
        if self.register_tokens is not None:
            leading = torch.cat([leading, self.register_tokens], dim=1)
        return torch.cat([leading.expand(*patches.shape[:2], -1, -1), patches], dim=2)

    def positions(self, height: int, width: int) -> Tensor:
        """The position table for an image of this size in pixels: (N, D)."""
        side = self.config.image_size // self.config.patch_size
        rows, columns = height // self.config.patch_size, width // self.config.patch_size
        table = self.pos_embed[0, 1:]
        if (rows, columns) == (side, side):
            return table
        grid = rearrange(table, "(h w) d -> 1 d h w", h=side)
        if self.config.position_resize == "offset":
            grid = F.interpolate(grid, scale_factor=((rows + 0.1) / side, (columns + 0.1) / side), mode="bicubic")
        else:
            antialias = self.config.position_resize == "antialias"
            grid = F.interpolate(grid, size=(rows, columns), mode="bicubic", antialias=antialias)
        return rearrange(grid, "1 d h w -> (h w) d")

    def depth_of(self, parameter_name: str) -> int:
        """0 for the embeddings, i for block i counted from 1, depth + 1 for the final norm."""
        part, *rest = parameter_name.split(".")
        return int(rest[0]) + 1 if part == "blocks" else len(self.blocks) + 1 if part == "norm" else 0
