"""The plain loop of timm or transformers over RGB arrays, in icvit's precision and with its allocator settings."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from icvit import hardware

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def read(paths):
    return (torch.from_numpy(np.stack([np.load(path) for path in paths])) / 255 - MEAN) / STD


def main(library, weights, images, out, batch_size):
    device = hardware.pick_device()
    if library == "timm":
        import timm

        model = timm.create_model(f"local-dir:{weights}", pretrained=True, num_classes=0)
    else:
        import transformers

        model = transformers.AutoModel.from_pretrained(weights)
    model, features, on_gpu = model.eval().to(device), [], device.type == "cuda"
    paths, workers = sorted(Path(images).rglob("*.npy")), hardware.cpu_count() if on_gpu else 0
    with torch.inference_mode(), hardware.autocast(device, hardware.pick_precision("auto", device)):
        for pixels in DataLoader(paths, int(batch_size), collate_fn=read, num_workers=workers, pin_memory=on_gpu):
            output = model(pixels.to(device, non_blocking=True))
            features.append(output if library == "timm" else output.pooler_output.flatten(1))
    np.save(out, torch.cat(features).float().cpu().numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
