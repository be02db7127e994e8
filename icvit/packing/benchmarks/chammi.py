"""CHAMMI (Chen et al., arXiv 2310.19224): three sources whose images are tapes, with the channels side by side."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from einops import rearrange

from icvit.errors import UserError, require
from icvit.packing.benchmarks.downloads import expect, expect_all, read_rows
from icvit.packing.entries import Entry
from icvit.packing.origins import File
from icvit.packing.readers.base import Raster, Selection

METADATA = "enriched_meta.csv"
TASKS = ("Task_one", "Task_two", "Task_three", "Task_four")
FLAGS = {"true": "True", "1": "True", "false": "False", "0": "False"}
KEPT_COLUMNS = ("train_test_split", "Structure", "source")


class Part(NamedTuple):
    channels: tuple[str, ...]
    tasks: tuple[str, ...]
    rows: int  # in the published set
    leave_out: str | None = None  # the column whose groups the last task leaves out in turn

    @property
    def task_columns(self) -> list[str]:
        return [*self.tasks, *filter(None, [self.leave_out])]


PARTS = {
    "Allen": Part(("nucleus", "membrane", "protein"), TASKS[:2], 65_103),
    "HPA": Part(("microtubules", "protein", "nucleus", "er"), TASKS[:3], 66_936, "cell_type"),
    "CP": Part(("nucleus", "er", "rna", "golgi", "mitochondria"), TASKS, 88_245, "Plate"),
}


@dataclass(frozen=True, slots=True)
class Tape:
    """A grey image of H x (C * width)."""

    file: File
    width: int

    def __str__(self) -> str:
        return str(self.file)

    def stamp(self) -> str:
        return f"{self.file.stamp()}:{self.width}"

    @contextmanager
    def open(self) -> Iterator[list[Raster]]:
        with self.file.open() as rasters:
            yield [self._fold(tape) for tape in rasters]

    def _fold(self, tape: Raster) -> Raster:
        sides = [side for side in tape.shape if side > 1]
        require(
            len(sides) == 2 and sides[1] % self.width == 0,
            f"its shape is {' x '.join(map(str, sides))}, which is no grey tape of channels {self.width} pixels wide. "
            "Download it again.",
        )

        def read(selection: Selection) -> np.ndarray:
            pixels = tape.read(tuple(slice(0, side) for side in tape.shape)).reshape(sides)
            return rearrange(pixels, "h (c w) -> c h w", w=self.width)[selection]

        return Raster("CYX", (sides[1] // self.width, sides[0], self.width), tape.dtype, read)


def list_chammi(root: Path) -> list[tuple[str, list[Entry]]]:
    sources = [(name, list_part(root, name)) for name in PARTS]
    for name, entries in sources:
        expect_all([str(entry.origins[0]) for entry in entries], root / name / METADATA)
    return sources


def list_part(root: Path, name: str) -> list[Entry]:
    """In the order of the table, which is that of the official feature files. Every task's rows are `test`."""
    part, folder, entries = PARTS[name], root.absolute(), []
    table = expect(root / name / METADATA, "Name the folder that holds CHAMMI's Allen, HPA and CP.")
    for line, row in read_rows(table, ["file_path", "channel_width", "Label", "train_test_split", *part.task_columns]):
        try:
            entries.append(_entry(row, part, folder))
        except UserError as error:
            raise UserError(f"{table}, line {line}: {error} Use the file as it was downloaded.") from None
    return entries


def _entry(row: dict[str, str], part: Part, root: Path) -> Entry:
    split, width = row["train_test_split"], row["channel_width"].removesuffix(".0")
    require(split == "Train" or split in part.tasks, f"train_test_split is '{split}', neither Train nor a task.")
    require(width.isdecimal() and int(width), f"channel_width is '{width}', not a number of pixels.")
    require(row["Label"] and row["file_path"], "Label or file_path is empty.")
    columns = {name: row[name] for name in (*part.task_columns, *KEPT_COLUMNS) if name in row}
    for task in part.tasks:
        columns[task] = FLAGS.get(row[task].lower(), "")
        require(columns[task], f"{task} is '{row[task]}', neither True nor False.")
    if split == "Train":
        require("True" not in map(columns.get, part.tasks), "a Train row is marked for a task.")
    else:
        require(columns[split] == "True", f"train_test_split is {split}, but that column is False.")
    tape = Tape(File(f"{root}/{row['file_path']}"), int(width))
    side = "train" if split == "Train" else "test"
    return Entry(row["file_path"], (tape,), row["Label"], side, channels=part.channels, columns=columns)
