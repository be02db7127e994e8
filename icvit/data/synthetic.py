"""Made-up cells, for the demo. The classes differ in the protein's pattern, and not in its amount."""

import csv
from pathlib import Path

import numpy as np
import tifffile

CHANNELS = ("dna", "protein", "cytoplasm")
PATTERNS = ("diffuse", "fibres", "membrane", "spots")
SIZE = 64


def write_cells(folder: Path, count: int) -> None:
    """`count` uint16 TIFFs and their manifest.csv, which is written last."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        pattern, name = PATTERNS[number % len(PATTERNS)], f"cell_{number:04d}.tif"
        tifffile.imwrite(folder / name, draw_cell(rng, pattern), imagej=True, metadata={"axes": "CYX"})
        split = ("train", "train", "train", "val", "test")[number // len(PATTERNS) % 5]
        rows.append((name, pattern, split, ";".join(CHANNELS)))
    with (folder / "manifest.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label", "split", "channels"), *rows])


def draw_cell(rng: np.random.Generator, pattern: str) -> np.ndarray:
    """(3, SIZE, SIZE) camera counts."""
    y, x = np.mgrid[:SIZE, :SIZE] - rng.normal(SIZE / 2, 3, (2, 1, 1))
    angle = rng.uniform(0, np.pi)
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    radius = np.hypot(along / rng.uniform(22, 30), across / rng.uniform(16, 24))  # 1 at the cell's edge
    body, nucleus = 1 / (1 + radius**16), 1 / (1 + (radius / rng.uniform(0.3, 0.45)) ** 8)
    spots = rng.normal(0, 10, (2, 12, 1, 1))
    protein = {
        "diffuse": body,
        "fibres": body * np.cos(across * rng.uniform(0.3, 0.5) + np.sin(along / 9)) ** 4,
        "membrane": np.exp(-(((radius - 0.95) / 0.1) ** 2)),
        "spots": body * np.exp(-((y - spots[0]) ** 2 + (x - spots[1]) ** 2) / 6).sum(axis=0),
    }[pattern]
    protein = 0.5 * body + 0.5 * protein * body.sum() / protein.sum()
    light = np.stack([nucleus, protein, body * (1 - 0.6 * nucleus)]) * rng.lognormal(4, 0.4, (3, 1, 1))
    return (100 + 8 * rng.poisson(light + 10)).astype(np.uint16)
