"""A ViT-S/16 finetuning step at 224 px as an MC-ViT and a DC-ViT, beside a plain joint-attention ViT.

    python bench/finetuning.py [--channels 3 5 8 18] [--compile] [--json]

The peer forms its attention matrices explicitly and runs eagerly, as the released ChannelViT does. Channel sampling,
masking and drop path are off on both sides, at one precision. On a CPU much of the gap is the allocator's, so the peer
runs twice: as released, and with icvit's allocator settings.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np
import torch
from timm.models.vision_transformer import Block
from torch import nn

from icvit import config as configs
from icvit import hardware
from icvit.data.loader import stream
from icvit.jobs.finetune import Finetuning
from icvit.jobs.shards import shards
from icvit.tasks.supervised_config import FinetuneConfig
from icvit.training.stepper import Stepper

CONTENDERS = {"joint ViT": "peer", "joint ViT, our allocator": "tuned-peer", "MC-ViT": "chadavit", "DC-ViT": "dcvit"}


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


def contend_as_peer(channels: int, batch_size: int, precision: str, tuned: bool) -> None:
    device = hardware.pick_device() if tuned or torch.cuda.is_available() else torch.device("cpu")
    model = JointViT(channels).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    images, labels = torch.randn(batch_size, channels, 224, 224).to(device), torch.randint(2, (batch_size,)).to(device)

    def step() -> None:
        with hardware.autocast(device, precision):
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    harness.serve(step, device)


def contend(channels: int, batch_size: int, precision: str, mode: str, preset: str) -> None:
    """icvit's step, from raw planes to updated weights."""
    settings = [f"batch_size={batch_size}", f"precision={precision}", "steps=1000", "keep=last", "drop_path=0"]
    config = configs.load(FinetuneConfig, [preset, "sampling.kind=none", "optimizer.clip=null", *settings])
    config.resolve(train_rows=4)
    device = hardware.pick_device()
    with tempfile.TemporaryDirectory() as folder:
        for number, image in enumerate(np.random.default_rng(0).poisson(400, (4, channels, 224, 224))):
            (Path(folder) / "ab"[number % 2]).mkdir(exist_ok=True)
            np.save(Path(folder) / "ab"[number % 2] / f"{number}.npy", image.astype(np.uint16))
        job = Finetuning(config, [shards(folder, Path(folder) / ".shards", axes="CYX", workers=1)], None, device)
        batches = list(stream(job.batches, range(2), 0, device))
    stepper = Stepper(job.task, config, device, mode == "compiled")
    numbered = enumerate(itertools.cycle(batches), start=100)
    harness.serve(lambda: stepper(*reversed(next(numbered))), device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--channels", type=int, nargs="+", default=[3, 5, 8, 18])
    parser.add_argument("--batch", type=int, help="2 on a CPU, 32 on a GPU")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="compile icvit's blocks")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    device, mode = hardware.pick_device(), "compiled" if args.compile else "eager"
    batch_size, precision = args.batch or (32 if device.type == "cuda" else 2), hardware.pick_precision("auto", device)
    results = {}
    for channels in args.channels:
        command = [sys.executable, __file__, "contend", str(channels), str(batch_size), precision, mode]
        rows = harness.race({name: [*command, preset] for name, preset in CONTENDERS.items()}, args.rounds)
        for name, row in rows.items():
            row["images_per_s"] = batch_size / row["seconds"]
            row["speed_ratio"] = rows["joint ViT"]["seconds"] / row["seconds"]
            row["memory_ratio"] = row["peak_gb"] / rows["joint ViT"]["peak_gb"]
            results[f"{channels} channels, {name}"] = row
    harness.report(f"{harness.describe(device)}, {precision}, batch {batch_size}, icvit {mode}", results, args.json)


if __name__ == "__main__":
    if sys.argv[1:2] != ["contend"]:
        main()
    elif sys.argv[-1].endswith("peer"):
        contend_as_peer(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], tuned=sys.argv[-1] == "tuned-peer")
    else:
        contend(int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
