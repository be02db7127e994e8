"""`icvit demo`: the ordinary commands, on synthetic images."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from icvit import hardware
from icvit.console import say
from icvit.data.synthetic import CHANNELS, PATTERNS, write_cells
from icvit.errors import require

IMAGES = 600
STEPS = 200
REPORT = "report.html"


def demo(out: str | Path = "icvit-demo") -> Path:
    """Run the demo's commands, each as a process of its own, and return the report."""
    environment = os.environ | demo_environment()
    for words in demo_commands(out):
        subprocess.run([sys.executable, "-m", "icvit", *words], check=True, env=environment)
    return Path(out).expanduser() / REPORT


def demo_environment() -> dict[str, str]:
    """The demo needs no GPU, so it hides one that torch cannot use."""
    if problem := hardware.unusable_gpu():
        say(f"Running on the CPU, as {problem}")
    return {"CUDA_VISIBLE_DEVICES": ""} if problem else {}


def demo_commands(out: str | Path) -> list[list[str]]:
    """Write the images, and return the commands that pack, pretrain, score, export and report on them."""
    out = Path(out).expanduser()
    images = out / "synthetic-cells"
    if not images.exists():
        others = out.exists() and (not out.is_dir() or any(not path.name.startswith(".") for path in out.iterdir()))
        require(not others, f"{out} holds other files. Give a new or empty folder as --out.")
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".demo-", dir=out) as staged:  # so that the folder is whole, or absent
            write_cells(Path(staged, images.name), IMAGES)
            Path(staged, images.name).rename(images)
    require((images / "manifest.csv").is_file(), f"{images} is not the demo's. Give a new or empty folder as --out.")
    say(
        f"{images} holds {IMAGES} synthetic images with the channels {', '.join(CHANNELS)} and the classes "
        f"{', '.join(PATTERNS)}. They show that icvit works; their scores say nothing about real images."
    )
    manifest, shards, run, export = map(str, (images / "manifest.csv", out / "shards", out / "run", out / "export"))
    return [
        ["shards", manifest, "--out", shards, "--name", "synthetic"],
        ["pretrain", "tiny", f"steps={STEPS}", "--data", shards, "--out", run],
        ["eval", "knn", "--weights", run, "--data", shards],
        ["eval", "linear", "--weights", run, "--data", shards],
        ["export", run, "--out", export],
        ["report", run, "--out", str(out / REPORT)],
    ]
