"""The listing of whatever the user names as a source."""

from dataclasses import replace
from pathlib import Path

from icvit.console import say
from icvit.data.groups import find_column
from icvit.errors import UserError, require, suggest
from icvit.packing.benchmarks import recognise
from icvit.packing.entries import Entry
from icvit.packing.listings.folders import list_folder, list_image
from icvit.packing.listings.manifests import TABLE_SUFFIXES, list_table
from icvit.packing.readers.ome_zarr import is_zarr


def list_source(
    source: Path, pattern: str | None = None, centres: bool = False, remap: str | None = None, planes: bool = False
) -> list[Entry]:
    require(source.exists(), f"{source} does not exist. Name an image, a folder or a CSV manifest.")
    require(source.suffix.lower() not in (".xlsx", ".xls", ".ods"), f"{source} is a workbook. Save it as 'CSV UTF-8'.")
    if (manifest := source / "manifest.csv").is_file():  # without its splits, test images would go to train
        say(f"--pattern passes over {manifest}, with its labels and splits." if pattern else f"Following {manifest}.")
        source = source if pattern else manifest
    if source.is_dir() and (benchmark := recognise(source)):  # as a plain folder, its test images would too
        raise UserError(f"{source} is a download of {benchmark}. Pack it with `icvit shards --format {benchmark}`.")
    is_table = source.is_file() and source.suffix.lower() in TABLE_SUFFIXES
    is_folder = source.is_dir() and not is_zarr(source)
    require(is_table or not (centres or remap), f"--crop and --remap need a table, and {source} is none. Name a CSV.")
    require(is_folder or not pattern, f"--pattern groups the files of a folder, and {source} is none. Leave it out.")
    if is_table:
        return list_table(source, centres, remap)
    return list_folder(source, pattern, planes) if is_folder else list_image(source)


def grouped(entries: list[Entry], columns: str | None) -> list[Entry]:
    return [replace(entry, group=_group_of(entry, columns)) for entry in entries] if columns else entries


def _group_of(entry: Entry, columns: str) -> str:
    cells = {"path": entry.image} | entry.columns
    cells |= {name: cell for name, cell in (("label", entry.label), ("group", entry.group)) if cell}
    values = []
    for typed in map(str.strip, columns.split(",")):
        if (name := find_column(typed, cells)) is None:
            raise UserError(f"--group: {entry.id} has no column '{typed}'. {suggest(typed, cells)}")
        require(cells[name], f"--group: '{typed}' is empty for {entry.id}. Fill it in.")
        values.append(cells[name])
    return "/".join(values)


def source_name(source: Path) -> str:
    """A folder's name, a file's without its suffix, and for `manifest.csv` that of the folder it lies in."""
    source = source.resolve() if source.name in ("", "..") else source.absolute()
    if source.is_dir():
        return source.name
    return source.parent.resolve().name if source.stem.lower() == "manifest" else source.stem
