"""Embedding as in a notebook: arrays in, NumPy out."""

import sys
from pathlib import Path

import numpy as np

import icvit
from icvit import hardware

if __name__ == "__main__":
    weights, images, out = sys.argv[1:]
    model = icvit.load(weights).to(hardware.pick_device())  # with icvit's allocator settings, as its rival has
    np.save(out, model.embed([np.load(path) for path in sorted(Path(images).rglob("*.npy"))]))
