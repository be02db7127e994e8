"""The baselines' patch embeddings, which merge all channels into N tokens before the first block.

Each gives every channel a filter and sums the responses. They differ in where the filters come from.
"""

import torch
from einops import einsum
from torch import Tensor, nn

from icvit.models.config import ViTConfig
from icvit.models.vit import learned_tokens, patchify

TEMPLATES_PER_CHANNEL = 10
HYPERNET_CODE, HYPERNET_HIDDEN = 256, 256


class Fusion(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.patch_size, self.pixels, self.narrow = config.patch_size, config.patch_size**2, max(1, config.width // 8)

    def forward(self, images: Tensor, ids: Tensor, present: float) -> Tensor:
        """(B, k, H, W) -> (B, 1, N, D). `ids` (k,) are the channels, which are a share `present` of their source's."""
        summed = einsum(patchify(images, self.patch_size), self.filters(ids), "b k n p, k d p -> b n d")
        return self.finish(summed, ids, present)[:, None]

    def filters(self, ids: Tensor) -> Tensor:
        """(k, outputs, P * P)."""
        raise NotImplementedError

    def finish(self, summed: Tensor, ids: Tensor, present: float) -> Tensor:
        raise NotImplementedError

    def _kaiming(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(torch.randn(*shape, self.pixels) * (2 / self.pixels) ** 0.5)


class EarlyFusion(Fusion):
    """One convolution over all channels. The channels that are present make up for the absent ones."""

    def __init__(self, config: ViTConfig, channels: int) -> None:
        super().__init__(config)
        self.proj = nn.Conv2d(channels, config.width, config.patch_size, stride=config.patch_size)

    def filters(self, ids: Tensor) -> Tensor:
        return self.proj.weight.flatten(2).transpose(0, 1)[ids]

    def finish(self, summed: Tensor, ids: Tensor, present: float) -> Tensor:
        assert self.proj.bias is not None
        return summed / present + self.proj.bias


class Depthwise(Fusion):
    def __init__(self, config: ViTConfig, channels: int) -> None:
        super().__init__(config)
        self.filter = self._kaiming(channels, config.width)
        self.channel_embed = learned_tokens(channels, config.width)
        self.share = nn.Parameter(1 / channels + 0.002 * torch.randn(channels))

    def filters(self, ids: Tensor) -> Tensor:
        return self.filter[ids] * self.share[ids, None, None]

    def finish(self, summed: Tensor, ids: Tensor, present: float) -> Tensor:
        return summed + (self.share[ids, None] * self.channel_embed[ids]).sum(dim=0)


class _Lifted(Fusion):
    """Narrow filters, whose sum a linear map lifts to the model's width."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__(config)
        self.lift = nn.Linear(self.narrow, config.width)

    def finish(self, summed: Tensor, ids: Tensor, present: float) -> Tensor:
        return self.lift(summed)


class TemplateMixing(_Lifted):
    def __init__(self, config: ViTConfig, channels: int) -> None:
        super().__init__(config)
        self.templates = self._kaiming(TEMPLATES_PER_CHANNEL * channels, self.narrow)
        self.mix = nn.Parameter(nn.init.orthogonal_(torch.empty(channels, len(self.templates))))

    def filters(self, ids: Tensor) -> Tensor:
        return einsum(self.mix[ids], self.templates, "k t, t d p -> k d p")


class HyperNet(_Lifted):
    def __init__(self, config: ViTConfig, channels: int) -> None:
        super().__init__(config)
        self.codes = nn.Parameter(torch.randn(channels, HYPERNET_CODE))
        self.generator = nn.Sequential(
            nn.Linear(HYPERNET_CODE, HYPERNET_HIDDEN), nn.Linear(HYPERNET_HIDDEN, self.narrow * self.pixels)
        )

    def filters(self, ids: Tensor) -> Tensor:
        return self.generator(self.codes[ids]).unflatten(1, (self.narrow, self.pixels))


FUSIONS = {"early": EarlyFusion, "depthwise": Depthwise, "template-mixing": TemplateMixing, "hypernet": HyperNet}
