"""The pretraining loader: its rate on one core, and its start and memory on an index of 10 million samples."""

import json
import math
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import torch

from bench.harness import DEVICE, REHEARSING, Result

SHARD_SAMPLES, BATCH_SIZE, SIDE = 4096, 1024, 16
SETTINGS = [f"batch_size={BATCH_SIZE}", "steps=1e7"]
SAMPLES, SOURCES, CHANNELS, SECONDS = 10_000_000, 75, 5, 25


def rate(folder: Path) -> Result:
    """A worker's whole job for a ViT-S/16: read, check, decode and scale planes; draw crops, masks and paths."""
    from bench.inputs import images_and_shards
    from icvit.commands.train import open_run

    makers = {}
    for channels in (3, 40):
        # Equally many bytes, or the smaller set would be read from the processor's cache.
        _, data = images_and_shards(folder / str(channels), 6000 // channels, (channels, 224, 224))
        for scaling in ("levels", "exposure", "dataset", "per-image"):
            request = open_run(
                "pretrain", "vit-s16", "batch_size=128", f"data.normalize={scaling}", data=data, out=folder / "run"
            )
            job = request.build(torch.device("cpu"))
            makers[f"{channels} channels, {scaling}"] = job.batches
    seconds = {name: [] for name in makers}
    for step in range(20):
        for number, (name, make) in enumerate(makers.items()):
            started = time.process_time()
            make(step + 20 * number)  # other samples than the last one's, which lie in the processor's cache
            seconds[name].append(time.process_time() - started)
    rows = {name: {"images_per_s": 128 / np.median(times)} for name, times in seconds.items()}
    return Result(
        "The loader on one core: a 224 x 224 uint16 channel an image", rows, "3,000 images/s, for any channels"
    )


def large_planes(folder: Path) -> Result:
    """One worker's whole job, with its copy to shared memory; and as many workers as training has, up to the device."""
    from bench.inputs import images_and_shards
    from icvit import hardware
    from icvit.commands.train import open_run
    from icvit.data.loader import stream

    batch_size = 4 if REHEARSING else 256
    _, data = images_and_shards(folder, 2 * batch_size, (1, 1080, 1080))
    request = open_run("pretrain", "vit-s16", f"batch_size={batch_size}", data=data, out=folder / "run")
    make, seconds = request.build(torch.device("cpu")).batches, []
    for step in range(5):
        started = time.process_time()
        make(step)[0].planes.share_memory_()
        seconds.append(time.process_time() - started)
    workers = max(1, hardware.pick_workers(None, torch.device("cuda")))
    arrivals = [time.perf_counter() for _ in stream(make, range(6 * workers), workers, DEVICE)][2 * workers - 1 :]
    rows = {
        "one core": {"images_per_s": batch_size / np.median(seconds)},
        f"{workers} workers, to the device": {"images_per_s": batch_size / np.diff(arrivals).mean()},
    }
    return Result("The loader on 1080 x 1080 uint16 planes", rows, "2,500 images/s on 16 cores")


def build(folder: Path, samples: int, sources: int, channels: int) -> None:
    """Full-size manifests and indexes. All shards are links to two small files, so no disk is measured."""
    from icvit.commands.shards import shards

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
        (source / "manifest.json").write_text(manifest.to_json())


def measure(folder: str, step: int, seconds: float) -> dict[str, float]:
    """In a fresh process that has imported torch. With no workers, it holds all that any one process would."""
    process, started = psutil.Process(), time.perf_counter()
    bare = process.memory_info().rss

    from icvit import config as configs
    from icvit.data.loader import stream
    from icvit.methods.dino.config import PretrainConfig
    from icvit.methods.dino.method import Dino
    from icvit.packing.sources import open_sources

    sources, config = open_sources([folder]), configs.load(PretrainConfig, SETTINGS)
    samples = sum(source.count("train") for source in sources)
    config.resolve(samples)
    make = Dino(config, sources, None, torch.device("cpu")).batches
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


def start(folder: Path) -> Result:
    build(folder, SAMPLES, SOURCES, CHANNELS)
    words = [sys.executable, "-m", "bench.loading", folder / "sources"]
    rows = {
        f"from step {step:,}": json.loads(subprocess.check_output([*words, str(step)]))
        for step in (0, 54_321, 9_000_000)
    }
    return Result(f"{SOURCES} sources of {CHANNELS} channels, batches of {BATCH_SIZE}; MB above `import torch`", rows)


BENCHMARKS = {"loader": rate, "loader-1080": large_planes, "loader-start": start}

if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), SECONDS)))
