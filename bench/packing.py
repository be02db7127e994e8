"""How fast `icvit shards` is, and how much memory it takes (Linux). The images are synthetic.

python bench/packing.py speed      beside a plain tifffile + ShardWriter loop, and the codec alone
python bench/packing.py scaling    10,000 and 100,000 small images
python bench/packing.py scene      one 10,980 x 10,980 x 13 scene in tiles
"""

import argparse
import io
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile

WORKERS = 2
DISTINCT_IMAGES = 16  # the others are links to these, so every contender reads from the page cache


def camera_like(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """12-bit blobs with shot noise."""
    rng = np.random.default_rng(seed)
    y, x = np.ogrid[: shape[-2], : shape[-1]]
    return rng.poisson(100 + 1500 * (np.sin(y / 17 + seed) * np.cos(x / 23)).clip(0) ** 2, shape).astype(np.uint16)


def write_images(folder: Path, count: int, shape: tuple[int, ...]) -> list[Path]:
    folder.mkdir()
    paths = [folder / f"{number}.tif" for number in range(count)]
    for number, path in enumerate(paths):
        if number < DISTINCT_IMAGES:
            image = camera_like(shape, number)
            tifffile.imwrite(path, image, photometric="minisblack", metadata={"axes": "CYX"})
        else:
            path.hardlink_to(paths[number % DISTINCT_IMAGES])
    return paths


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


def codec_alone(paths: list[Path]) -> None:
    images = [tifffile.imread(path) for path in paths[:DISTINCT_IMAGES]]

    def encode_share(worker: int) -> None:
        for number in range(worker, len(paths), WORKERS):
            for plane in images[number % DISTINCT_IMAGES]:
                imagecodecs.zstd_encode(plane, level=1)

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


def speed(scratch: Path) -> None:
    import webdataset  # noqa: F401  (its import is not the plain loop's work)

    paths = write_images(scratch / "images", 2300, (5, 512, 512))
    contenders = {
        "plain loop": lambda out: plain_loop(paths, out),
        "icvit shards": lambda out: icvit_shards(scratch / "images", out),
        "codec alone": lambda out: codec_alone(paths),
    }
    rounds = [[timed(work, scratch)[0] for work in contenders.values()] for _ in range(3)]
    for name, times in zip(contenders, zip(*rounds, strict=True), strict=True):
        rate = len(paths) / statistics.median(times)
        print(f"{name}: {rate:.0f} images/s of 5 x 512 x 512 ({', '.join(f'{seconds:.1f} s' for seconds in times)})")


def scaling(scratch: Path) -> None:
    for count in (10_000, 100_000):
        folder = write_images(scratch / str(count), count, (3, 32, 32))[0].parent
        before = sum(os.times()[2:4])  # the CPU time of children is steadier than the clock
        seconds, peak = timed(lambda out, folder=folder: icvit_shards(folder, out), scratch)
        cpu = sum(os.times()[2:4]) - before
        print(f"{count:,} images of 3 x 32 x 32: {seconds:.1f} s, {cpu:.1f} CPU s, {peak:.0f} MB")


def scene(scratch: Path) -> None:
    side, block, path = 10_980, camera_like((13, 512, 512), 0).transpose(1, 2, 0).copy(), scratch / "scene.tif"
    tiles = (block for _ in range((side // 512 + 1) ** 2))
    layout = {"photometric": "minisblack", "planarconfig": "contig", "tile": (512, 512), "compression": "zstd"}
    tifffile.imwrite(path, tiles, shape=(side, side, 13), dtype="uint16", compressionargs={"level": 1}, **layout)
    seconds, peak = timed(lambda out: icvit_shards(path, out, "--tile", "256"), scratch)
    print(f"{side:,} x {side:,} x 13 in tiles of 256: {seconds:.1f} s, {peak:.0f} MB")


if __name__ == "__main__":
    benchmarks = {"speed": speed, "scaling": scaling, "scene": scene}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    with tempfile.TemporaryDirectory() as folder:
        benchmarks[parser.parse_args().benchmark](Path(folder))
