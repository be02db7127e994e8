"""From patch tokens to a class for every pixel."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icvit.hardware import widen
from icvit.models.classifier import ClassifierConfig, Head
from icvit.models.config import ViTConfig
from icvit.models.pooling import Pooled, PoolingConfig, PositionPooling

WIDTH = 32  # features of a pixel
STRIDE = 4  # a token is unfolded into squares of about this many pixels a side


class PixelDecoder(Head):
    """The tokens say what lies in a patch, and the pixels where its edges run. Two small convolutions join them.

    A channel's pixels enter through a vector that is looked up by its id, so channels may be missing here too.
    """

    reads_patches = True

    def __init__(self, vit: ViTConfig, outputs: int, channels: int, config: ClassifierConfig) -> None:
        super().__init__(vit, outputs, channels, config)
        self.patch_size, self.unfolded = vit.patch_size, max(1, vit.patch_size // STRIDE)
        self.context = nn.Linear(vit.width, WIDTH * self.unfolded**2)
        self.colours = nn.Parameter(torch.randn(channels, WIDTH) / 2)
        self.mix = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.classify = nn.Conv2d(WIDTH, outputs, 3, padding=1)

    @staticmethod
    def pooling(vit: ViTConfig, config: PoolingConfig) -> nn.Module:
        return PositionPooling(vit.width, config)

    def forward(self, pooled: Pooled, images: Tensor, ids: Tensor) -> Tensor:
        """(B, outputs, H, W)."""
        assert pooled.positions is not None
        height, width = images.shape[-2:]
        context = self.context(pooled.positions).unflatten(1, (height // self.patch_size, -1)).permute(0, 3, 1, 2)
        context = F.pixel_shuffle(context, self.unfolded).contiguous(memory_format=torch.channels_last)
        with torch.autocast(
            images.device.type, enabled=False
        ):  # neighbouring bands differ in the digits that bf16 lacks
            # A mean over the channels that are present. asinh keeps a hot pixel from swamping its neighbours.
            colours = self.colours[ids] * (len(self.colours) ** 0.5 / images.shape[1])
            pixels = (_asinh(images).permute(0, 2, 3, 1) @ colours).permute(0, 3, 1, 2).to(context.dtype)
            features = F.gelu(F.interpolate(context, (height, width), mode="bilinear") + pixels)
        return widen(self.classify(features + F.gelu(self.mix(features))))


def _asinh(values: Tensor) -> Tensor:
    """On a CPU, torch's own is not vectorised, and would be the decoder's slowest step."""
    return (values.abs() + (values.square() + 1).sqrt()).log() * values.sign()
