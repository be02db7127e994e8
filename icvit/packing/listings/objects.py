"""`--objects`: a listing of fields becomes one of the objects in their masks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from icvit.console import progress, say
from icvit.data.groups import find_column
from icvit.errors import UserError, require, suggest
from icvit.packing import limits
from icvit.packing.entries import Entry
from icvit.packing.listings.manifests import locate
from icvit.packing.masks import Objects, measure
from icvit.packing.options import Options
from icvit.packing.parallel import in_parallel
from icvit.packing.reader import Window

OWN_COLUMNS = ("object", "x", "y", "area", "edge")
FIELDS_PER_TASK = 64


def list_objects(
    fields: Sequence[Entry], options: Options, source: Path, remap: str | None, workers: int | None
) -> list[Entry]:
    """A field whose mask cannot be used stays one entry, with its `fault`."""
    assert options.objects and options.crop
    fields = _with_masks(fields, options.objects, source, remap)
    tasks = [fields[start : start + FIELDS_PER_TASK] for start in range(0, len(fields), FIELDS_PER_TASK)]
    found: list[Objects | str] = []
    with progress("Reading masks", len(fields)) as advance:
        for part in in_parallel(partial(_measure_each, options=options), tasks, workers):
            found += part
            advance(len(part))
    count = sum(len(objects.ids) for objects in found if not isinstance(objects, str))
    require(count <= limits.SAMPLES, f"{count:,} objects are above the limit of {limits.SAMPLES:,}. Pack several sets.")
    entries, empty = [], []
    for field, objects in zip(fields, found, strict=True):
        if isinstance(objects, str):
            entries.append(replace(field, fault=objects))
        elif len(objects.ids):
            entries += _entries(field, objects, options.crop)
        else:
            empty.append(field.mask)
    require(entries, f"--objects {options.objects}: every mask is empty. Check the segmentation.")
    if empty:
        say(f"{len(empty):,} masks hold no object, such as {empty[0]}.")
    if padded := sum(entry.columns["edge"] == "true" for entry in entries if entry.centre):
        say(f"{padded:,} of {count:,} crops reach past the edge of their field. They are padded, and `edge` is true.")
    return entries


def _with_masks(fields: Sequence[Entry], typed: str, source: Path, remap: str | None) -> list[Entry]:
    names = dict.fromkeys(name for field in fields for name in field.columns)
    if (column := find_column(typed, names)) is None:
        hint = suggest(typed, names) if names else "List the fields in a CSV, with the columns `path` and `mask`."
        raise UserError(f"--objects: {source} has no column '{typed}'. {hint}")
    folder = str((source if source.is_dir() else source.parent).absolute())
    # A field's own `x` and `y` are mostly those of the stage.
    renamed = {name: f"field_{name}" for own in OWN_COLUMNS if (name := find_column(own, names))}

    def with_mask(field: Entry) -> Entry:
        if not (path := field.columns.get(column, "").replace("\\", "/")):
            return replace(field, fault=field.fault or f"{field.id}: `{column}` is empty. Give the path of its mask.")
        columns = {renamed.get(name, name): cell for name, cell in field.columns.items()}
        return replace(field, mask=locate(path, folder, remap), columns=columns)

    return [with_mask(field) for field in fields]


def _measure_each(fields: Sequence[Entry], options: Options) -> list[Objects | str]:
    """A field's objects, or what is wrong with it."""
    found: list[Objects | str] = []
    for field in fields:
        try:
            found.append(field.fault or measure(field, options))
        except UserError as error:
            found.append(str(error))
    return found


def _entries(field: Entry, objects: Objects, side: int) -> Iterator[Entry]:
    for number, y, x, area in zip(*(each.tolist() for each in objects[:4]), strict=True):
        centre = math.floor(y + 0.5), math.floor(x + 0.5)
        crop = Window.around(centre, side)
        edge = crop.within(objects.height, objects.width) != crop
        cells = (str(number), f"{x:.2f}", f"{y:.2f}", str(area), "true" if edge else "false")
        columns = field.columns | dict(zip(OWN_COLUMNS, cells, strict=True))
        yield replace(field, id=f"{field.id}#y{centre[0]}x{centre[1]}-{number}", centre=centre, columns=columns)
