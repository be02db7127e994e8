"""Each channel's cls and mean patch token from transformers' Dinov2Model, with its default attention (SDPA)."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import Dinov2Model

from icvit import hardware


def read(paths):
    return torch.from_numpy((np.concatenate([np.load(path) for path in paths])[:, None].astype(np.float32) - 400) / 400)


def main(weights, images, out, mode, batch_size):
    device = hardware.pick_device()  # with icvit's allocator settings, which speed it up
    precision, on_gpu = hardware.pick_precision("auto", device), device.type == "cuda"
    # `mixed` is icvit's precision. `half` also rounds the weights and the residual stream.
    dtype = hardware.DTYPES[precision] if mode == "half" else torch.float32
    model, features = Dinov2Model.from_pretrained(weights, dtype=dtype).to(device), []
    loader = DataLoader(
        sorted(Path(images).rglob("*.npy")),
        int(batch_size),
        collate_fn=read,
        num_workers=hardware.cpu_count() if on_gpu else 0,
        pin_memory=on_gpu,
    )
    with torch.inference_mode(), hardware.autocast(device, precision if mode == "mixed" else "fp32"):
        for planes in loader:
            tokens = model(planes.to(device, non_blocking=True).to(dtype)).last_hidden_state
            features.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1))
    np.save(out, torch.cat(features).float().cpu().numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
