"""A ViT-S/16 DINOv2 step (2 x 224 + 8 x 96 px, 65,536 prototypes), beside the same step from lightly and timm.

    python bench/pretraining.py [--compile] [--json]

It runs on a GPU where there is one. The first run installs lightly into bench/.venv-peer.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np

from icvit import config as configs
from icvit import hardware
from icvit.data.loader import stream
from icvit.jobs.pretrain import pretraining_batches
from icvit.jobs.shards import shards
from icvit.models.vit import ViT
from icvit.tasks.distillation import Distillation
from icvit.tasks.distillation_config import PretrainConfig
from icvit.training.stepper import Stepper

PEER = "lightly + timm"
HEAD_FLOP_PER_IMAGE = 9.5e9  # about 31 masked and 10 cls rows, forward and backward, and the teacher's


def contend(batch_size: int, precision: str, mode: str, targets: str) -> None:
    """icvit's step, from raw planes to updated weights."""
    settings = [f"batch_size={batch_size}", f"precision={precision}", f"loss.targets={targets}", "steps=1000"]
    config = configs.load(PretrainConfig, ["dinov2", "vit-s16", "model.layerscale=1e-5", *settings])
    config.resolve(train_rows=0)
    device = hardware.pick_device()
    with tempfile.TemporaryDirectory() as folder:
        for number, image in enumerate(np.random.default_rng(0).poisson(400, (16, 224, 224))):
            np.save(Path(folder) / f"{number}.npy", image.astype(np.uint16))
        source = shards(folder, Path(folder) / ".shards", workers=1)
        batches = list(stream(pretraining_batches(config, [source], np.ones(1)), range(8), 0, device))
    stepper = Stepper(Distillation(config, ViT(config.model)), config, device, mode == "compiled")
    numbered = enumerate(itertools.cycle(batches), start=100)
    harness.serve(lambda: stepper(*reversed(next(numbered))), device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, help="16 on a CPU, 128 on a GPU")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="compile both sides")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    device = hardware.pick_device()
    batch_size, precision = (
        args.batch or (128 if device.type == "cuda" else 16),
        hardware.pick_precision(args.precision, device),
    )
    common = [str(batch_size), precision, "compiled" if args.compile else "eager"]
    ours = [sys.executable, __file__, "contend", *common]
    peer = [harness.peer_python("lightly"), str(Path(__file__).with_name("pretraining_peer.py")), *common]
    # lightly has no Sinkhorn-Knopp for these losses, so the equal work is centering. Sinkhorn is icvit's default.
    results = harness.race(
        {PEER: peer, "icvit": [*ours, "centering"], "icvit, Sinkhorn": [*ours, "sinkhorn"]}, args.rounds
    )
    config = PretrainConfig()
    config.resolve(train_rows=0)
    limit = harness.matrix_rate(device, hardware.DTYPES[precision]) / (config.flop_per_image(1) + HEAD_FLOP_PER_IMAGE)
    for row in results.values():
        row["images_per_s"] = batch_size / row["seconds"]
        row["speed_ratio"] = results[PEER]["seconds"] / row["seconds"]
        row["memory_ratio"] = row["peak_gb"] / results[PEER]["peak_gb"]
        row["share_of_matrix_rate"] = row["images_per_s"] / limit
    harness.report(f"{harness.describe(device)}, {precision}, batch {batch_size}, {common[-1]}", results, args.json)


if __name__ == "__main__":
    if sys.argv[1:2] == ["contend"]:
        contend(int(sys.argv[2]), *sys.argv[3:])
    else:
        main()
