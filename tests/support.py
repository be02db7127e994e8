"""Small data and short ways to run icvit, for all tests."""

import csv
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from icvit import tensorfile
from icvit.commands.shards import shards
from icvit.runs.run import Run

ROOT = Path(__file__).parent.parent
REAL_DATA = ROOT.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(not REAL_DATA.is_dir(), reason="the real images are not beside the checkout")
needs_gpu = pytest.mark.skipif(
    os.environ.get("CUDA_VISIBLE_DEVICES") == "", reason="needs ICVIT_TEST_GPU=1, or bench/pretend.sh"
)
PRETENDING = bool(os.environ.get("ICVIT_PRETEND_GPU"))
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]

# A model small enough that a step takes milliseconds.
MODEL = ["model={width: 16, depth: 3, heads: 2, patch_size: 4, image_size: 16}"]
BASICS = ["batch_size=8", "steps=4", "precision=fp32", "compile=false", "workers=0", "log_every=1"]
MICRO = [*MODEL, *BASICS, "head={prototypes: 24, hidden: 20, bottleneck: 6}", "crops={local_count: 3, local_size: 8}"]
COMMAND = re.compile(r"(?:^[ \t]*(?:\$ )?(?:\w+=\S+ +)*|&& |-m |/bin/)icvit +(\w.*?)(?= [|>&#]| 2>|$)", re.MULTILINE)


def commands_in(code):
    """The words of each icvit command in a block of shell code."""
    return [shlex.split(line) for line in COMMAND.findall(code.replace("\\\n", " "))]


def pack_arrays(folder, images, channels=None, **columns):
    """Pack (C, H, W) arrays into the source `folder`. Each keyword is a manifest column."""
    raw = folder.with_name(folder.name + "-raw")
    raw.mkdir(parents=True)
    columns = {"path": [f"{number}.npy" for number in range(len(images))], **columns}
    for name, image in zip(columns["path"], images, strict=True):
        np.save(raw / name, image)
    with (raw / "manifest.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return shards(raw / "manifest.csv", folder, channels=channels, axes="CYX", workers=1)


def pack_stripes(folder, channels, dtype, shape, count=40, seed=0):
    """A labelled source whose classes are flat and striped images, with train, val and test rows."""
    rng = np.random.default_rng(seed)
    stripes = np.arange(shape[1]) // 2 % 2
    offset = -60 if np.dtype(dtype).kind == "f" else 60
    images = [
        (rng.normal(offset, 8, (len(channels), *shape)) + 80 * stripes * (number % 2)).astype(dtype)
        for number in range(count)
    ]
    labels = [("flat", "striped")[number % 2] for number in range(count)]
    splits = [("train", "train", "train", "val", "test")[number // 2 % 5] for number in range(count)]
    return pack_arrays(folder, images, channels, label=labels, split=splits, well=[f"{n:03d}" for n in range(count)])


def command(*words, processes=1):
    launcher = ["torch.distributed.run", "--standalone", f"--nproc-per-node={processes}", "-m"] if processes > 1 else []
    return [sys.executable, "-m", *launcher, "icvit", *map(str, words)]


def finish(words, seconds=240, **options):
    """Like `subprocess.run`, but one that hangs fails with the stacks of all its processes, and leaves none behind."""
    options["env"] = {**(options.get("env") or os.environ), "PYTHONFAULTHANDLER": "1"}
    with psutil.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            output = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            for member in [*reversed(process.children(recursive=True)), process]:
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(signal.SIGABRT)
            pytest.fail(f"{words} hung:\n{process.communicate()[1]}")
    return subprocess.CompletedProcess(words, process.returncode, *output)


def icvit(*words, processes=1, code=0, **options):
    """Run the real program and check its exit code."""
    done = finish(command(*words, processes=processes), **options)
    assert done.returncode == code, done.stderr
    return done


def final_tensors(run, prefix=""):
    return tensorfile.read_tensors(Run(Path(run)).checkpoints()[-1], prefix)


def assert_same_tensors(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
