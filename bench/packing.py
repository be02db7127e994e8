"""How fast `icvit shards` is, and how much memory it takes."""

import io
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile

from bench import inputs
from bench.harness import Result
from bench.inputs import DISTINCT_IMAGES, camera_like
from icvit.data.members import compress_noisy
from icvit.data.shards import Source

WORKERS = 2
INDIAN_PINES = Path(__file__).parents[2] / "shared/data/indian_pines/manifest.csv"


def write_images(folder: Path, count: int, shape: tuple[int, ...]) -> list[Path]:
    write = partial(tifffile.imwrite, photometric="minisblack", metadata={"axes": "CYX"})
    return inputs.write_images(folder, count, shape, ".tif", write)


def plain_loop(paths: list[Path], out: Path) -> None:
    from webdataset import ShardWriter

    with ShardWriter(str(out / "%06d.tar"), maxsize=256e6, verbose=0) as writer:
        for number, path in enumerate(paths):
            sample = {"__key__": f"{number:09d}", "json": {"id": path.name}}
            for channel, plane in enumerate(tifffile.imread(path)):
                npy = io.BytesIO()
                np.save(npy, plane)
                sample[f"c{channel:03d}.npy.zst"] = bytes(imagecodecs.zstd_encode(npy.getbuffer(), level=1))
            writer.write(sample)


def codec_alone(paths: list[Path], encode: Callable[[memoryview], bytes]) -> None:
    images = [tifffile.imread(path) for path in paths[:DISTINCT_IMAGES]]

    def encode_share(worker: int) -> None:
        for number in range(worker, len(paths), WORKERS):
            for plane in images[number % DISTINCT_IMAGES]:
                encode(plane.data.cast("B"))

    with ThreadPoolExecutor(WORKERS) as pool:  # the codec releases the interpreter lock
        list(pool.map(encode_share, range(WORKERS)))


def resident_bytes(pid: int) -> int:
    """Of a process and all below it."""
    with suppress(OSError):
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = [
            child for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
        ]
        return pages * os.sysconf("SC_PAGESIZE") + sum(resident_bytes(int(child)) for child in children)
    return 0


def icvit_shards(source: Path, out: Path, *options: str) -> float:
    """Run the whole command, start-up included, and return its peak memory in MB."""
    command = [sys.executable, "-m", "icvit", "shards", source, "--out", out, "--workers", str(WORKERS), *options]
    peak = 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.05)
    if process.returncode:
        sys.exit(process.returncode)
    return peak / 1e6


def timed(work: Callable[[Path], float | None], scratch: Path) -> tuple[float, float | None]:
    """Seconds until the output is on disk, and what `work` returned."""
    out = scratch / "out"
    out.mkdir()
    os.sync()
    start = time.perf_counter()
    result = work(out)
    os.sync()
    seconds = time.perf_counter() - start
    shutil.rmtree(out)
    return seconds, result


def speed(scratch: Path) -> Result:
    import webdataset  # noqa: F401  (its import is not the plain loop's work)

    paths = write_images(scratch / "images", 2300, (5, 512, 512))
    few = paths[::4]  # the loop has no start-up to spread, and would take most of the time
    contenders = {
        "plain loop, in one process": (few, lambda out: plain_loop(few, out)),
        "icvit shards": (paths, lambda out: icvit_shards(scratch / "images", out)),
        "its codec alone": (paths, lambda out: codec_alone(paths, compress_noisy)),
        "zstd's own level 1 alone": (paths, lambda out: codec_alone(paths, partial(imagecodecs.zstd_encode, level=1))),
    }
    rounds = [[len(some) / timed(work, scratch)[0] for some, work in contenders.values()] for _ in range(3)]
    loop, _, codec, level_1 = rates = [statistics.median(each) for each in zip(*rounds, strict=True)]
    rows = {
        name: {"images_per_s": rate, "to_its_codec": rate / codec, "to_level_1": rate / level_1, "to_loop": rate / loop}
        for name, rate in zip(contenders, rates, strict=True)
    }
    title = f"Packing 5 x 512 x 512 on {WORKERS} workers, beside the codec alone and tifffile + ShardWriter"
    return Result(title, rows, "75% of its codec alone")


def scaling(scratch: Path) -> Result:
    rows = {}
    for count in (10_000, 100_000):
        write_images(folder := scratch / str(count), count, (3, 32, 32))
        before = sum(os.times()[2:4])  # the CPU time of children is steadier than the clock
        seconds, peak = timed(lambda out, folder=folder: icvit_shards(folder, out), scratch)
        cpu = sum(os.times()[2:4]) - before
        rows[f"{count:,} images"] = {"seconds": seconds, "cpu_seconds": cpu, "peak_mb": peak}
    return Result("Packing images of 3 x 32 x 32", rows)


def scene(scratch: Path) -> Result:
    side, block, path = 10_980, camera_like((13, 512, 512), 0).transpose(1, 2, 0).copy(), scratch / "scene.tif"
    tiles = (block for _ in range((side // 512 + 1) ** 2))
    layout = {"photometric": "minisblack", "planarconfig": "contig", "tile": (512, 512), "compression": "zstd"}
    tifffile.imwrite(path, tiles, shape=(side, side, 13), dtype="uint16", compressionargs={"level": 1}, **layout)
    seconds, peak = timed(lambda out: icvit_shards(path, out, "--tile", "256"), scratch)
    return Result(
        "Packing a scene in tiles of 256", {f"{side:,} x {side:,} x 13": {"seconds": seconds, "peak_mb": peak}}
    )


def small_planes(scratch: Path) -> Result:
    """Indian Pines where it lies beside the checkout, and else a made-up scene with as many bands."""
    import torch

    from icvit.commands.train import open_run
    from icvit.packing.listings.dispatch import list_source
    from icvit.packing.options import Options
    from icvit.packing.pack import pack

    table, rows, makers = INDIAN_PINES, {}, {}
    if not table.exists():
        (path,), table = write_images(scratch, 1, (200, 70, 70)), scratch / "crops.csv"
        table.write_text("path,x,y\n" + "".join(f"{path},{x},{y}\n" for x in range(4, 66) for y in range(4, 66)))
    entries = list_source(table, centres=True)
    for name, single in (("a member for each plane", True), ("shared members", False)):
        out, started = scratch / name, time.process_time()
        source = pack(entries, out, "crops", Options(crop=8), as_released=single, workers=1)
        stored = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
        rows[name] = {"size_to_raw": stored / (source.count() * 200 * 8 * 8 * 2)}
        rows[name]["packed_per_s"] = source.count() / (time.process_time() - started)
        run = open_run("pretrain", "tiny", "batch_size=128", "eval_every=0", data=out, out=scratch / "run")
        makers[name, "pretraining_loader_per_s"] = run.build(torch.device("cpu")).batches
        makers[name, "whole_images_per_s"] = partial(read_whole_images, source)
    seconds = dict.fromkeys(makers, 0.0)
    for step, key in itertools.product(range(17), makers):  # a pass, with its reading of the index
        started = time.process_time()
        makers[key](step)
        seconds[key] += time.process_time() - started
    for (name, column), spent in seconds.items():
        rows[name][column] = 17 * 128 / spent
    return Result(f"Crops of 200 x 8 x 8 from {table.parent.name}, on one core", rows, "1.3 times raw, and no slower")


def read_whole_images(source: Source, step: int) -> None:
    for slot in range(128 * step, 128 * (step + 1)):
        source.read(0, slot, range(200))


BENCHMARKS = {
    "packing": speed,
    "packing-small-planes": small_planes,
    "packing-scaling": scaling,
    "packing-scene": scene,
}
