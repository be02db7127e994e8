"""A map as people script it: the scene in memory, one window at a time, and the mean of overlapping logits."""

import sys

import numpy as np
import rasterio
import torch

import icvit
from icvit import hardware

if __name__ == "__main__":
    weights, scene, out = sys.argv[1:]
    device = hardware.pick_device()  # with icvit's allocator settings, as its rival has
    model = icvit.load(weights).to(device).inference
    mean, std = np.array([[channel.mean, channel.std] for channel in model.statistics], np.float32).T[..., None, None]
    with rasterio.open(scene) as file:
        image, profile = torch.from_numpy((file.read() - mean) / std), file.profile
    size, ids, shape = model.size, model.ids(), image.shape[1:]
    tops, lefts = ([*range(0, side - size, size * 3 // 4), side - size] for side in shape)
    sums = torch.zeros(len(model.classes), *shape, device=device)
    with torch.no_grad(), hardware.autocast(device, model.precision):
        for top in tops:
            for left in lefts:
                window = np.s_[:, top : top + size, left : left + size]
                sums[window] += model.model(image[window][None].to(device), ids, 0)[1][0]
    with rasterio.open(out, "w", **profile | {"count": 1, "dtype": "uint8", "compress": "deflate"}) as file:
        file.write(sums.max(dim=0).indices.byte().cpu().numpy(), 1)
