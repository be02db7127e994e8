"""How soon the loader gives its first batch, and how much memory it takes, on an index of 10 million samples.

    python bench/loader.py [--samples N] [--sources N] [--channels N] [--seconds N] [--json]

Manifests and indexes have their full size. The pixels are small, and all shards are links to the same two files, so
this measures the bookkeeping and not a disk.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import psutil
import torch

SHARD_SAMPLES, BATCH_SIZE, SIDE = 4096, 1024, 16
SETTINGS = [f"batch_size={BATCH_SIZE}", "steps=1e7"]


def build(folder: Path, samples: int, sources: int, channels: int) -> None:
    from icvit.jobs.shards import shards

    (folder / "raw").mkdir()
    for number, image in enumerate(np.random.default_rng(0).integers(0, 4096, (SHARD_SAMPLES, channels, SIDE, SIDE))):
        np.save(folder / "raw" / f"{number}.npy", image.astype(np.uint16))
    model = shards(folder / "raw", folder / "model", axes="CYX", workers=1)
    (shard,) = model.manifest.shards
    names = [f"train-{number:06d}" for number in range(math.ceil(samples / sources / SHARD_SAMPLES))]
    for number in range(sources):
        source = folder / "sources" / f"source-{number}"
        (source / "index").mkdir(parents=True)
        for name in names:
            for pattern in ("{}.tar", "index/{}.parquet"):
                os.link(folder / "model" / pattern.format(shard.name), source / pattern.format(name))
        manifest = replace(model.manifest, name=source.name, shards=[replace(shard, name=name) for name in names])
        (source / "manifest.json").write_text(json.dumps(asdict(manifest)))


def measure(folder: str, step: int, seconds: float) -> dict[str, float]:
    """In a fresh process that has imported torch. With no workers, it holds all that any one process would."""
    process, started = psutil.Process(), time.perf_counter()
    bare = process.memory_info().rss

    from icvit import config as configs
    from icvit.data.loader import stream
    from icvit.data.order import source_shares
    from icvit.jobs.pretrain import pretraining_batches
    from icvit.jobs.sources import open_sources
    from icvit.tasks.distillation_config import PretrainConfig

    sources, config = open_sources([folder]), configs.load(PretrainConfig, SETTINGS)
    samples = sum(source.count("train") for source in sources)
    config.resolve(samples)
    make = pretraining_batches(config, sources, source_shares(sources, {}))
    # Striding over a tenth of the data with each batch reaches new shards as fast as a long run would in days.
    steps = range(step, 2 * config.steps, samples // BATCH_SIZE // 10)
    moments, megabytes = [], []
    for _ in stream(make, steps, 0, torch.device("cpu")):
        moments.append(time.perf_counter() - started)
        megabytes.append((process.memory_info().rss - bare) / 1e6)
        if moments[-1] > moments[0] + seconds and len(moments) >= 4:
            break
    middle = len(megabytes) // 2
    return {
        "samples": samples,
        "first_batch_s": moments[0],
        "passes_spanned": len(moments) / 10,
        "MB_first_half": max(megabytes[:middle]),
        "MB_second_half": max(megabytes[middle:]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"samples": 10_000_000, "sources": 75, "channels": 5, "seconds": 25}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure[0], int(options.measure[1]), options.seconds)))
        return
    from harness import describe, report

    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder), options.samples, options.sources, options.channels)
        words = [sys.executable, __file__, f"--seconds={options.seconds}", "--measure", f"{folder}/sources"]
        results = {
            f"from step {step:,}": json.loads(subprocess.check_output([*words, str(step)]))
            for step in (0, 54_321, 9_000_000)
        }
    title = (
        f"{options.sources} sources of {options.channels} channels, batches of {BATCH_SIZE}; MB above `import torch`"
    )
    report(f"{title}; {describe(torch.device('cpu'))}", results, options.json)


if __name__ == "__main__":
    main()
