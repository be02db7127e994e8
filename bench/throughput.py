"""`icvit pretrain` from compressed shards to updated weights: images/s, data wait, and the time to the first steps.

    python bench/throughput.py [--json] [key=value ...]

It makes its own uint16 shards, with camera-like noise, and reads the run's metrics. It is sized for a GPU.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np

from icvit import hardware
from icvit.jobs.shards import shards
from icvit.training.run import Run

IMAGES = 1024
LOG_EVERY = 20
CASES = {  # the shape of an image, and the settings
    "ViT-S/16, 8 x 224 x 224": ((8, 224, 224), ["vit-s16", "batch_size=256"]),
    "ViT-S/8, 18 x 32 x 32": ((18, 32, 32), ["vit-s8", "model.image_size=32", "batch_size=1024"]),
}


def make_shards(folder: Path, shape: tuple[int, int, int]) -> str:
    rng = np.random.default_rng(0)
    light = np.kron(rng.gamma(2, 400, (16, shape[0], shape[1] // 8, shape[2] // 8)), np.ones((8, 8)))
    (folder / "images").mkdir()
    np.save(
        folder / "images" / "stack.npy", np.tile(100 + rng.poisson(light).astype(np.uint16), (IMAGES // 16, 1, 1, 1))
    )
    return shards(folder / "images", folder / "shards", axes="NCYX").address


def measure(shape: tuple[int, int, int], settings: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        places = ["--data", make_shards(folder, shape), "--out", folder / "run"]
        subprocess.run([sys.executable, "-m", "icvit", "pretrain", *settings, *places], check=True)
        first, *rows = Run(folder / "run").metrics()
    batch_size = int([word for word in settings if word.startswith("batch_size=")][-1].split("=")[1])
    steady = {key: statistics.median(row[key] for row in rows) for key in ("images_per_s", "data_wait")}
    return steady | {"warmup_seconds": first["step"] * batch_size / first["images_per_s"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    common = ["steps=140", f"log_every={LOG_EVERY}", "compile=true", *args.settings]
    results = {name: measure(shape, [*settings, *common]) for name, (shape, settings) in CASES.items()}
    harness.report(f"{harness.describe(hardware.pick_device())}, {hardware.cpu_count()} cores", results, args.json)


if __name__ == "__main__":
    main()
