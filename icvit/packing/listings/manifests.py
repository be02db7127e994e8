"""The listing of a table: icvit's own manifest, or CellProfiler's LoadData."""

import math
import os
import re
import unicodedata
import urllib.parse
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from icvit.errors import UserError, require
from icvit.packing.entries import Entry
from icvit.packing.listings.tables import read_table
from icvit.packing.options import SPLITS
from icvit.packing.origins import File
from icvit.packing.parts import Plane
from icvit.packing.splits import split_named

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
OWN_COLUMNS = ("path", "label", "split", "group", "channels")
LOAD_DATA_FILE = re.compile(r"(?:Image_)?(FileName|URL)_(.+)", re.IGNORECASE)
LOAD_DATA_LOCATION = re.compile(r"(?:Image_)?(FileName|PathName|URL)_.+", re.IGNORECASE)
CENTRE_COLUMNS = (
    "{}",
    "center_{}",
    "centre_{}",
    "location_center_{}",
    "nuclei_location_center_{}",
    "areashape_center_{}",
)


def list_table(table: Path, centres: bool = False, remap: str | None = None) -> list[Entry]:
    """An entry for each row. With `centres`, a row is a cell in an image. `remap` is OLD=NEW, for paths that moved."""
    require(not remap or "=" in remap, f"--remap {remap}: give the old start of the paths and the new one, as OLD=NEW.")
    folder, entries = str(table.absolute().parent), []
    for line, row in read_table(table, lambda name: name.lower() == "path" or LOAD_DATA_FILE.fullmatch(name), "path"):
        try:
            entries.append(_entry(row, folder, centres, remap))
        except UserError as error:
            raise UserError(f"{table}, line {line}: {error}") from None
    require(entries, f"{table} lists no images. Add a row for each below the header.")
    _check_split_column(table, entries)
    if 0 < len(alone := [entry.id for entry in entries if entry.group is None]) < len(entries):
        raise UserError(  # merged cells are saved so
            f"{table}: `group` is empty in {len(alone):,} rows, such as that of {alone[0]}. They could belong to the "
            "group above or to none. Fill it in."
        )
    if not centres:
        _check_not_cells(table, entries)
    return _told_apart(entries) if centres else entries


def _entry(row: dict[str, str], folder: str, centres: bool, remap: str | None) -> Entry:
    cells = {name.lower(): cell for name, cell in row.items()}
    columns = {name: cell for name, cell in row.items() if name.lower() not in OWN_COLUMNS}
    if "path" in cells:
        paths, channels = _items(cells["path"]), _items(cells.get("channels", ""))
    else:
        paths, channels = _load_data_files(row, cells)
        columns = {name: cell for name, cell in columns.items() if not LOAD_DATA_LOCATION.fullmatch(name)}
    require(paths and all(paths), "a path is empty. Fill it in, or remove the row.")
    require(
        all(channels) and len(set(channels)) == len(channels), "a channel name is empty or repeated. Name each once."
    )
    paths = tuple(path.replace("\\", "/") for path in paths)
    centre, origins = _centre(cells) if centres else None, tuple(locate(path, folder, remap) for path in paths)
    if "path" not in cells:
        origins = _load_data_planes(origins, channels, cells)
        paths = tuple(path + getattr(origin, "marks", "") for path, origin in zip(paths, origins, strict=True))
    return Entry(
        id=";".join(paths) + (f"#y{centre[0]}x{centre[1]}" if centre else ""),
        origins=origins,
        label=cells.get("label") or None,
        split=split_in(cells["split"]) if "split" in cells else None,
        group=cells.get("group") or None,
        channels=channels,
        centre=centre,
        columns=columns,
    )


def _items(cell: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in cell.removesuffix(";").split(";")) if cell else ()


def _load_data_files(row: dict[str, str], cells: dict[str, str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Paths and channel names from FileName_X with PathName_X, or from URL_X."""
    paths: dict[str, str] = {}
    for name, cell in row.items():
        column = LOAD_DATA_FILE.fullmatch(name)
        if not column or column[2].lower().startswith("illum"):  # a correction function is no channel
            continue
        if column[1].lower() == "url":
            paths.setdefault(column[2], urllib.parse.unquote(re.sub(r"^file:(//)?", "", cell)))
        else:
            parent = cells.get(name.lower().replace("filename", "pathname", 1), "").rstrip("/\\")
            paths[column[2]] = f"{parent}/{cell}" if parent and cell else cell
    return tuple(paths.values()), tuple(paths)


def _load_data_planes(files: tuple[File, ...], channels: tuple[str, ...], cells: dict[str, str]) -> tuple[File, ...]:
    """The part of its file that Series_X, Frame_X and Channel_X choose for each channel X."""
    origins: list[File] = []
    for file, name in zip(files, channels, strict=True):
        series, frame, channel = (_index(cells, f"{kind}_{name}") for kind in ("Series", "Frame", "Channel"))
        whole = series is None and frame is None and channel is None
        origins.append(file if whole else Plane(file.path, series or 0, frame, channel, files.count(file) > 1))
    require(
        len(set(origins)) == len(origins),
        "several channels name the same part of one file. Tell them apart in `Frame_` columns, or list that file once, "
        "in a `path` column.",
    )
    return tuple(origins)


def _index(cells: dict[str, str], column: str) -> int | None:
    """CellProfiler writes -1 or nothing where there is no choice, and spreadsheets write 1 as 1.0."""
    cell = cells.get(column.lower()) or cells.get(f"image_{column.lower()}", "")
    number = re.fullmatch(r"(\d+)(?:[.,]0+)?|-1(?:[.,]0+)?|nan?|none|", cell, re.IGNORECASE)
    require(number, f"{column} is '{cell}'. Give a whole number, counted from 0.")
    return int(number[1]) if number and number[1] else None


def locate(path: str, folder: str, remap: str | None) -> File:
    old, _, new = (remap or "").replace("\\", "/").partition("=")
    if old and f"{path}/".startswith(old.rstrip("/") + "/"):
        path = f"{Path(new).absolute()}/{path[len(old) :]}"
    require("://" not in path, f"{path} is not a local file. Download it, and pass --remap OLD=NEW.")
    require(
        os.name == "nt" or not re.match(r"[A-Za-z]:/", path),
        f"{path} is on a Windows drive. Make the paths relative to the table, or pass --remap '{path[:2]}=FOLDER'.",
    )
    whole = Path(folder, path)
    if not path.isascii() and not whole.exists():  # macOS stores accents apart from their letters
        decomposed = Path(folder, unicodedata.normalize("NFD", path))
        whole = decomposed if decomposed.exists() else whole
    return File(str(whole.resolve() if ".." in whole.parts else whole))


def split_in(cell: str) -> str:
    split = split_named(cell)
    if split is None:
        raise UserError(f"the split is '{cell}'. Use one of {', '.join(SPLITS)} in every row.")
    return split


def _centre_columns(names: Container[str]) -> tuple[str, str] | None:
    """The first whole pair of y and x, among names in lower case."""
    pairs = ((form.format("y"), form.format("x")) for form in CENTRE_COLUMNS)
    return next((pair for pair in pairs if pair[0] in names and pair[1] in names), None)


def _centre(cells: dict[str, str]) -> tuple[int, int]:
    if (pair := _centre_columns(cells)) is None:
        raise UserError("--crop needs each cell's centre. Add the columns `x` and `y`, in pixels.")
    return _coordinate(cells[pair[0]], "y"), _coordinate(cells[pair[1]], "x")


def _coordinate(text: str, axis: str) -> int:
    require(
        not re.fullmatch(r"[1-9]\d{0,2},\d{3}", text),
        f"{axis} is '{text}', where the comma could mark decimals or thousands. Write it with a point or without.",
    )
    try:
        return math.floor(float(text.replace(",", ".")) + 0.5)
    except (ValueError, OverflowError):
        raise UserError(f"{axis} is '{text}'. Give a number of pixels.") from None


def _told_apart(entries: list[Entry]) -> list[Entry]:
    """Cells whose centres round to one pixel are numbered. A row that repeats another keeps its id, and is refused."""
    first: dict[str, Entry] = {}
    others: dict[str, list[dict[str, str]]] = defaultdict(list)
    for place, entry in enumerate(entries):
        if first.setdefault(entry.id, entry).columns != entry.columns:
            seen = others[entry.id]
            seen += [] if entry.columns in seen else [entry.columns]
            entries[place] = replace(entry, id=f"{entry.id}-{seen.index(entry.columns) + 2}")
    return entries


def _check_not_cells(table: Path, entries: list[Entry]) -> None:
    first: dict[str, Entry] = {}
    for entry in entries:
        if first.setdefault(entry.id, entry).columns != entry.columns:
            centred = _centre_columns({name.lower() for name in entry.columns})
            raise UserError(
                f"{table} has several rows for {entry.id}. If a row is a cell, cut the cells out first: icvit shards "
                f"{table} --out DIR --crop 64{'' if centred else ', with their centres in the columns `x` and `y`'}. "
                "If not, it is listed twice: keep one row."
            )


def _check_split_column(table: Path, entries: list[Entry]) -> None:
    """Splits under another heading would put the test rows in train."""
    for name in entries[0].columns if entries[0].split is None else ():
        splits = {split_named(entry.columns[name]) for entry in entries if entry.columns[name]}
        require(
            None in splits or splits <= {"train"},
            f"{table} has no `split` column, but `{name}` holds names of splits. Rename it to `split`.",
        )
