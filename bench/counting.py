"""A pretraining step as it is built for an H100: its kernels and their bytes. These are counts, and need no GPU."""

import json
import subprocess
import sys

from bench.harness import Result, peer_python
from bench.inputs import images_and_shards

DEFAULTS = ["adapt=false", "batch_size=256", "steps=1000"]  # ViT-S/16 DINOv2 with 65,536 prototypes


def count(steps, *arguments, python=sys.executable):
    words = [python, "-m", "bench.simulation.count", str(steps), *arguments]
    return json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)


def pretraining(folder):
    _, data = images_and_shards(folder, 16, (1, 224, 224))
    counts = {
        f"lightly, {mode}": count(2, "lightly", mode, python=peer_python("lightly")) for mode in ("eager", "compiled")
    }
    for name, settings in {
        "icvit, centering and AdamW": ["loss.targets=centering", "optimizer.kind=adamw"],
        "icvit": [],
        "icvit, compile=false": ["compile=false"],
    }.items():
        counts[name] = count(2, "pretrain", data, *DEFAULTS, *settings)
    rows = {
        name: {
            "kernels": each["kernels"],
            "tflop": each["flop"] / 1e12,
            "product_gb": each["product_bytes"] / 1e9,
            "other_gb": each["other_bytes"] / 1e9,
        }
        for name, each in counts.items()
    }
    return Result("Counted, not timed: a step of ViT-S/16 DINOv2 on 256 images of 224 x 224", rows)


BENCHMARKS = {"count-h100": pretraining}
