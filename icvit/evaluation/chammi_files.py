"""The files that CHAMMI's official evaluator reads and writes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from icvit.data.shards import USER_COLUMN_PREFIX
from icvit.errors import UserError, require
from icvit.files import atomic, write_text
from icvit.packing.benchmarks.chammi import PARTS, list_part

FORMAT_VERSION = 1
FEATURES = "features.npy"
RECORD = "features.json"  # says what the features were computed from
RESULTS = "_full_results.csv"  # after the classifier's name
LARGEST_VALUE = 1e15  # whose squares still add up in float32


def read_metadata(root: Path, name: str) -> pa.Table:
    """A source's `enriched_meta.csv`, as the table that its shards would have."""
    entries = list_part(root, name)
    own = {column: [getattr(entry, column) for entry in entries] for column in ("id", "label", "split")}
    asked = {column: [entry.columns[column] for entry in entries] for column in PARTS[name].task_columns}
    return pa.table(own | {"group": own["id"]} | {USER_COLUMN_PREFIX + key: cells for key, cells in asked.items()})


def find_features(folder: Path, name: str, rows: int) -> Path:
    """A source's `features.npy` or only npy file, checked by its header."""
    found = (
        [folder / name / FEATURES] if (folder / name / FEATURES).is_file() else sorted(folder.glob(f"{name}/[!.]*.npy"))
    )
    require(found, f"{folder / name / FEATURES} is missing. Save a row of features there for each row of its table.")
    require(len(found) == 1, f"{folder / name} holds several npy files. Name the one to score {FEATURES}.")
    try:
        array = np.lib.format.open_memmap(found[0], "r")
    except ValueError as error:
        raise UserError(f"{found[0]} is not a whole npy array of numbers ({error}). Save it again.") from error
    require(
        array.ndim == 2 and array.shape[1] and array.dtype.kind in "fiu",
        f"{found[0]} holds {array.dtype} of shape {array.shape}. Save a 2-D array of floats.",
    )
    require(
        len(array) == rows,
        f"{found[0]} has {len(array):,} rows and {name} has {rows:,} images. Embed every row of its enriched_meta.csv, "
        "Train included, in file order.",
    )
    return found[0]


def read_features(path: Path) -> Tensor:
    array = np.load(path, allow_pickle=False)
    extremes = np.abs([array.min(axis=1), array.max(axis=1)], dtype=float).max(axis=0)
    if len(wrong := np.flatnonzero(~(extremes < LARGEST_VALUE))):
        raise UserError(
            f"{path} has NaN, infinite or huge values in {len(wrong):,} rows, first in row {wrong[0]} "
            "(counted from 0). Compute those features again."
        )
    return torch.from_numpy(np.ascontiguousarray(array, np.float32))


def claim(folder: Path, record: Mapping[str, Any]) -> None:
    """Make `folder` that of the features which `record` describes. It never takes the place of other features."""
    text, path = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1), folder / RECORD
    same = path.is_file() and path.read_bytes() == text.encode()
    taken = (
        path.exists() or any((folder / name / FEATURES).exists() for name in PARTS) or any(folder.glob(f"*{RESULTS}"))
    )
    require(same or not taken, f"{folder} holds other features or results. Choose another --out, or delete it.")
    write_text(path, text)


def write_features(folder: Path, name: str, features: Tensor) -> None:
    with atomic(folder / name / FEATURES) as partial, partial.open("wb") as file:
        np.save(file, features.numpy())


def write_results(
    folder: Path, scores: Mapping[str, Mapping[str, Any]], classifier: str, metric: str | None, claimed: bool
) -> Path:
    """In a folder that is not `claimed`, a file of this name may be the official evaluator's, or of other features."""
    lines = ["dataset,task,classifier,accuracy,f1_score_macro"]
    lines += [
        f"{task.replace('/', ',')},{classifier},{score['accuracy']},{score['macro_f1']}"
        for task, score in scores.items()
    ]
    path = folder / f"{classifier}{f'_{metric}' if metric else ''}{RESULTS}"
    text = "\n".join(lines) + "\n"
    free = claimed or not path.exists() or path.read_bytes() == text.encode()
    require(free, f"{path} holds other results. Choose another --out, or delete it.")
    write_text(path, text)
    return path
