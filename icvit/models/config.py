"""The shape of a ViT."""

from dataclasses import dataclass
from typing import Literal

from icvit.errors import require


@dataclass
class ViTConfig:
    width: int = 384  # of a token
    depth: int = 12  # the number of blocks
    heads: int = 6  # of attention
    patch_size: int = 16  # side of a patch, in pixels
    image_size: int = 224  # side of the input, and of global crops; other sizes resize the position table
    in_channels: int = 1  # more than one is an early-fusion ViT; set from the data
    mlp_ratio: int = 4  # the MLP's width over a token's
    qkv_bias: bool = True  # a bias on queries, keys and values
    swiglu: bool = False  # a gated MLP, in place of the GELU one
    layerscale: float | None = None  # LayerScale's starting value; null for none
    registers: int = 0  # learned tokens beside cls, which no loss reads
    norm_eps: float = 1e-6  # of LayerNorm
    position_resize: Literal["exact", "antialias", "offset"] = "exact"  # imported weights keep their own convention

    def __post_init__(self) -> None:
        for key in ("width", "depth", "heads", "patch_size", "image_size", "in_channels", "mlp_ratio"):
            require(getattr(self, key) >= 1, f"model.{key} must be at least 1, got {getattr(self, key)}.")
        require(self.registers >= 0, f"model.registers cannot be negative, got {self.registers}.")
        require(
            self.width % self.heads == 0,
            f"model.width ({self.width}) must be a multiple of model.heads ({self.heads}).",
        )

    def grid(self, size: int, key: str) -> int:
        """Patches along a side of `size` pixels, which the user set as `key`."""
        require(
            size >= self.patch_size and size % self.patch_size == 0,
            f"{key} ({size}) must be a multiple of the patch size ({self.patch_size}). "
            f"Try {max(1, round(size / self.patch_size)) * self.patch_size}.",
        )
        return size // self.patch_size

    def weights(self) -> int:
        """Of the blocks' matrices, which are nearly all."""
        return self.depth * (4 + 2 * self.mlp_ratio) * self.width**2

    def flop(self, tokens: int) -> float:
        """Operations in one forward pass over a sequence of `tokens`."""
        return self.depth * tokens * self.width * (2 * (4 + 2 * self.mlp_ratio) * self.width + 4 * tokens)
