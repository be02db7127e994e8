"""ChaMAEViT's channel-aware decoder. It serves training only, and is no part of the saved weights."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from icvit.models.block import Block, output_of
from icvit.models.channel_vit import Visible
from icvit.models.config import ViTConfig
from icvit.models.pooling import Tokens
from icvit.models.vit import init_linear_layers, learned_tokens

HEADS = 16


class Decoder(nn.Module):
    def __init__(self, vit: ViTConfig) -> None:
        super().__init__()
        self.embed = nn.Linear(vit.width, vit.width)
        self.mask_token = learned_tokens(1, 1, vit.width)
        heads = math.gcd(HEADS, vit.width)
        self.block = Block(replace(vit, heads=heads, qkv_bias=False, layerscale=None, swiglu=False, mlp_ratio=4))
        self.norm = nn.LayerNorm(vit.width, eps=vit.norm_eps)
        self.pixels = nn.Linear(vit.width, vit.patch_size**2)
        init_linear_layers(self)

    def forward(self, tokens: Tokens, embeddings: Tensor, visible: Visible) -> tuple[Tensor, Tensor]:
        """The pixels (B, h, P * P) of the hidden patches, and their places (B, h) among the C * N.

        `embeddings` (C, N, D) are the encoder's own, of channel and position.
        """
        channels, patches, width = embeddings.shape
        shown = (visible.channels[:, None] * patches + visible.positions).flatten(1)  # (B, c * n)
        known = self.embed(tokens.patches.flatten(1, 2)).to(embeddings.dtype)
        grid = self.mask_token.expand(len(shown), channels * patches, -1).scatter(
            1, shown[..., None].expand_as(known), known
        )
        leading = self.embed(tokens.leading.mean(dim=1))
        sequence = torch.cat([leading, grid + embeddings.flatten(0, 1)], dim=1)
        is_shown = shown.new_zeros(grid.shape[:2]).scatter(1, shown, 1)
        hidden = is_shown.argsort(dim=1, stable=True)[:, : grid.shape[1] - shown.shape[1]]
        starts = torch.arange(len(shown), device=shown.device)[:, None] * sequence.shape[1] + leading.shape[1]
        outputs = output_of(self.block(sequence[:, None], None, (starts + hidden).flatten()))
        return self.pixels(self.norm(outputs.view(*hidden.shape, width))), hidden
