"""CHAMMI-75: a grey PNG for every channel, and a table that says which of them form an image."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from icvit.errors import UserError, require
from icvit.packing.benchmarks.downloads import expect_columns
from icvit.packing.entries import Entry
from icvit.packing.origins import File

METADATA = "CHAMMI-75_*metadata.csv"
STUDY = "experiment.study"
COLUMNS = ("imaging.multi_channel_id", "imaging.channel", "imaging.channel_type", "storage.path", "geometry.channels")
TEST_FOLDER = "CHAMMI-75_test/"


class Plane(NamedTuple):
    number: int
    kind: str
    path: str
    expected: int | None  # channels in its image


def list_chammi75(source: Path) -> Iterator[tuple[str, list[Entry]]]:
    """A source for each study, or several where its images differ in their number of channels."""
    tables = [source] if source.is_file() else sorted(source.glob(METADATA))
    require(tables, f"{source} has no {METADATA}. Name the folder that holds it and the unzipped images.")
    require(len(tables) == 1, f"{source} has several tables. Name one: {' or '.join(map(str, tables))}.")
    table, rows = tables[0].absolute(), _read(tables[0])
    for study in sorted(rows[STUDY].unique().to_pylist()):
        require(re.fullmatch(r"\w[\w.-]*", study), f"{table}: the study '{study}' cannot name a folder. Rename it.")
        by_count: dict[int, dict[str, list[Plane]]] = defaultdict(dict)
        for image, planes in _images(rows.filter(pc.equal(rows[STUDY], study)), table).items():
            by_count[planes[0].expected or len(planes)][image] = planes
        for count, images in sorted(by_count.items()):
            names = _channel_names([planes for planes in images.values() if len(planes) == count])
            entries = [_entry(image, planes, count, names, table) for image, planes in images.items()]
            yield study if len(by_count) == 1 else f"{study}-{count}ch", entries


def _read(table: Path) -> pa.Table:
    """Through Arrow, because the full table has millions of rows."""
    needed, lines = [STUDY, *COLUMNS], csv.ParseOptions(newlines_in_values=True)
    try:
        with csv.open_csv(table, parse_options=lines) as reader:
            expect_columns(table, reader.schema.names, needed)
        as_text = csv.ConvertOptions(include_columns=needed, column_types=dict.fromkeys(needed, pa.string()))
        rows = csv.read_csv(table, parse_options=lines, convert_options=as_text)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{table} is not a readable CSV ({str(error)[:200]}). Download it again.") from error
    require(len(rows), f"{table} has no rows. Download it again.")
    return rows


def _images(rows: pa.Table, table: Path) -> dict[str, list[Plane]]:
    images = defaultdict(list)
    for image, channel, kind, path, expected in zip(*(rows[name].to_pylist() for name in COLUMNS), strict=True):
        if (number := _whole(channel)) is None:
            raise UserError(f"{table}: imaging.channel is '{channel}' for {path}. Give its number.")
        images[image].append(Plane(number, kind, path, _whole(expected)))
    return {image: sorted(planes, key=lambda plane: plane.number) for image, planes in images.items()}


def _whole(cell: str) -> int | None:
    return int(digits) if (digits := cell.removesuffix(".0")).isdecimal() else None


def _channel_names(images: Sequence[list[Plane]]) -> tuple[str, ...]:
    """The type of each channel where all images agree on it, and else its place."""
    kinds = [
        {plane.kind.replace(",", "") for plane in planes} - {"unknown", ""} for planes in zip(*images, strict=True)
    ]
    names = [min(found) if len(found) == 1 else f"ch{place}" for place, found in enumerate(kinds, 1)]
    return tuple(f"{name}_{place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1))


def _entry(image: str, planes: list[Plane], count: int, names: tuple[str, ...], table: Path) -> Entry:
    numbers = [plane.number for plane in planes]
    whole = len(planes) == len(set(numbers)) == count
    return Entry(
        id=image,
        origins=tuple(File(f"{table.parent}/{plane.path}") for plane in planes),
        split="test" if planes[0].path.startswith(TEST_FOLDER) else None,
        channels=names,
        fault=None if whole else f"{table}: {image} should have {count} channels, and has the numbers {numbers}.",
    )
