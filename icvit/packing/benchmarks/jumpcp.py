"""JUMP-CP single cells, as insitro released them and ChannelViT splits and labels them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from icvit.console import say
from icvit.errors import UserError, require
from icvit.packing.benchmarks.downloads import expect, expect_all, expect_columns, read_rows
from icvit.packing.entries import Entry
from icvit.packing.origins import File
from icvit.packing.readers.base import Raster

PLATE = "BR00116991"  # the benchmark's
KINDS = {PLATE: "compound", "BR00116993": "compound", "BR00117000": "crispr"}
PLATE_MAPS = "platemap_and_metadata"
CHANNELS = ("mito", "agp", "rna", "er", "dna", "high_zbf", "low_zbf", "brightfield")
CONTROL = "control"
ADVICE = f"Name the folder that holds {PLATE}.pq, {PLATE}/ and {PLATE_MAPS}/."


@dataclass(frozen=True, slots=True)
class Cell:
    """An npy file with its channels first."""

    file: File

    def __str__(self) -> str:
        return str(self.file)

    def stamp(self) -> str:
        return self.file.stamp()

    @contextmanager
    def open(self) -> Iterator[list[Raster]]:
        with self.file.open() as (raster,):
            require(len(raster.shape) == 3, f"its shape is {raster.shape}, not channels, height and width.")
            yield [replace(raster, axes="CYX")]


def list_jumpcp(source: Path) -> list[tuple[str, list[Entry]]]:
    """`source` is the release's folder, or another plate's table in it."""
    table = expect(source if source.is_file() else source / f"{PLATE}.pq", ADVICE).absolute()
    require(table.stem in KINDS, f"{table} is not the table of a released plate ({', '.join(KINDS)}). {ADVICE}")
    cells, labels = _read(table, ["ID", "well_loc", "path"]), well_labels(table.parent, KINDS[table.stem])
    entries = [
        Entry(
            id=name,
            origins=(Cell(File(f"{table.parent}/{table.stem}/{path.rpartition('/')[2]}")),),  # path is an s3:// address
            label=labels[well],
            split=split,
            channels=CHANNELS,
            columns={"well_loc": well},
        )
        for (name, well, path), split in zip(cells, draw_splits(len(cells)), strict=True)
        if well in labels
    ]
    require(entries, f"No well of {table} has a label in {table.parent / PLATE_MAPS}. Download both again.")
    if len(entries) < len(cells):
        say(f"Left out {len(cells) - len(entries):,} cells of wells without a label, as the benchmark does.")
    expect_all([str(entry.origins[0]) for entry in entries], table)
    return [("", entries)]


def draw_splits(count: int) -> list[str]:
    """The published split: by cell, 60/20/20, from NumPy's legacy generator."""
    ranks = np.random.RandomState(0).permutation(count).argsort()
    train, validation = count * 3 // 5, count // 5
    return ["train" if rank < train else "val" if rank < train + validation else "test" for rank in ranks.tolist()]


def well_labels(root: Path, kind: str) -> dict[str, str]:
    """Each well's gene target. Control wells have an empty key, which matches the metadata's empty key."""
    metadata, plate_map = (
        expect(root / PLATE_MAPS / f"JUMP-Target-1_{kind}_{part}.tsv", ADVICE) for part in ("metadata", "platemap")
    )
    targets = dict(_read(metadata, ["broad_sample", "target" if kind == "compound" else "gene"]))
    wells = _read(plate_map, ["well_position", "broad_sample"])
    return {well: targets[sample] or CONTROL for well, sample in wells if sample in targets}


def _read(table: Path, columns: Sequence[str]) -> list[Any]:
    """A tuple of text for each row. The release has Parquet under the name .tsv, so the content tells the format."""
    with table.open("rb") as file:
        if file.read(4) != b"PAR1":
            return [tuple(row[name] for name in columns) for _, row in read_rows(table, columns)]
    try:
        expect_columns(table, pq.read_schema(table).names, columns)
        found = pq.ParquetFile(table).read(list(columns))
        return list(zip(*(found[name].cast(pa.string()).fill_null("").to_pylist() for name in columns), strict=True))
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{table} is damaged ({error}). Download it again.") from error
