"""A ViT-S/16 over all channels' tokens that forms its attention matrices, eagerly, as the released ChannelViT does.

Its batch is on the device before the clock starts.
"""

import sys

import torch
from timm.models.vision_transformer import Block
from torch import nn

from bench.contenders import run_steps
from icvit import hardware


class JointViT(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(1, 384, 16, stride=16)
        self.cls, self.positions, self.channels = (
            nn.Parameter(0.02 * torch.randn(shape)) for shape in [(1, 1, 384), (196, 384), (channels, 1, 384)]
        )
        self.blocks = nn.Sequential(*(Block(384, 6, qkv_bias=True) for _ in range(12)), nn.LayerNorm(384))
        for block in self.blocks[:-1]:
            block.attn.fused_attn = False
        self.head = nn.Linear(384, 2)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        patches = self.project(images.flatten(0, 1)[:, None]).flatten(2).mT.unflatten(0, images.shape[:2])
        tokens = (patches + self.positions + self.channels).flatten(1, 2)
        return self.head(self.blocks(torch.cat([self.cls.expand(len(images), -1, -1), tokens], dim=1))[:, 0])


def main(metrics, channels, batch_size, steps, log_every):
    device = hardware.pick_device()  # with icvit's allocator settings, which speed it up
    precision, model = hardware.pick_precision("auto", device), JointViT(channels).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    images, labels = torch.randn(batch_size, channels, 224, 224).to(device), torch.randint(2, (batch_size,)).to(device)

    def step():
        with hardware.autocast(device, precision):
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    run_steps(step, steps, log_every, metrics)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
