"""`icvit demo`: the ordinary commands, on synthetic images."""

from pathlib import Path

from icvit.console import say
from icvit.data.synthetic import CHANNELS, PATTERNS, write_cells
from icvit.errors import require

IMAGES = 600
STEPS = 300


def demo_commands(out: str | Path) -> list[list[str]]:
    """Write the images, and return the commands that pack, pretrain, export and score them."""
    out = Path(out).expanduser()
    images = out / "synthetic-cells"
    require(
        images.is_dir() or not out.exists() or (out.is_dir() and not any(out.iterdir())),
        f"{out} holds other files. Give a new or empty folder as --out.",
    )
    if not (images / "manifest.csv").exists():
        write_cells(images, IMAGES)
    say(
        f"{images} holds {IMAGES} synthetic images with the channels {', '.join(CHANNELS)} and the classes "
        f"{', '.join(PATTERNS)}. They show that icvit works; their scores say nothing about real images."
    )
    manifest, shards, run, export = map(str, (images / "manifest.csv", out / "shards", out / "run", out / "export"))
    return [
        ["shards", manifest, "--out", shards, "--name", "synthetic"],
        ["pretrain", "tiny", f"steps={STEPS}", "--data", shards, "--out", run],
        ["export", run, "--out", export],
        ["eval", "knn", "--weights", export, "--data", shards],
        ["eval", "linear", "--weights", export, "--data", shards],
    ]
