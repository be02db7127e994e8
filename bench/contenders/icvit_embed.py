"""Embedding as in a notebook: arrays in, NumPy out."""

import sys
from pathlib import Path

import numpy as np
import torch

import icvit

if __name__ == "__main__":
    weights, images, out = sys.argv[1:]
    model = icvit.load(weights).to("cuda" if torch.cuda.is_available() else "cpu")
    np.save(out, model.embed([np.load(path) for path in sorted(Path(images).rglob("*.npy"))]))
