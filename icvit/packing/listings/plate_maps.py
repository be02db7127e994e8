"""`--join`: a second table, such as a plate map, adds its columns to the rows that it matches."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from icvit.console import say, some
from icvit.data.groups import PLATE, WELL, WELL_COLUMN, WELL_ROW, column_like, find_column, well_columns, well_name
from icvit.errors import UserError, require
from icvit.packing.entries import Entry
from icvit.packing.listings.manifests import OWN_COLUMNS, split_in
from icvit.packing.listings.plate_grids import Cells, find_grids, well_rows
from icvit.packing.listings.tables import read_table, read_text


class Key(NamedTuple):
    """Something that both tables state. Only a well may take two columns, its row and its column."""

    ours: list[str]
    theirs: list[str]
    is_well: bool = False

    def value(self, cells: Cells, names: list[str]) -> str:
        parts = [cells.get(name, "") for name in names]
        return well_name(*parts) if self.is_well else parts[0]


def join(entries: Sequence[Entry], table: Path, skip_bad: bool) -> list[Entry]:
    """With `skip_bad`, an entry that does not match exactly one row gets a `fault`. Otherwise it is refused at once."""
    require(table.is_file(), f"--join {table} is not a file. Name a CSV.")
    listed = [_cells(entry) for entry in entries]
    names = list(dict.fromkeys(name for cells in listed for name in cells))
    plates = {cells.get(name, "") for name in column_like(PLATE, names) for cells in listed} - {""}
    rows = _read(table, names, plates)
    require(rows, f"{table} has no rows. Add one for each well below the header.")
    theirs = list(dict.fromkeys(name for _, row in rows for name in row))
    keys = _keys(names, theirs, table)
    added = [name for name in theirs if not any(name in key.theirs for key in keys)]
    require(added, f"{table} has only columns that the images have too, so it adds nothing. Rename those to add.")
    matches = defaultdict(list)
    for line, row in rows:
        matches[tuple(key.value(row, key.theirs) for key in keys)].append((line, row))
    joined, faults, used = [], {}, set()
    for entry, cells in zip(entries, listed, strict=True):
        found = matches.get(tuple(key.value(cells, key.ours) for key in keys), [])
        used |= {line for line, _ in found}
        if len(found) == 1:
            joined.append(_with_cells(entry, {name: found[0][1].get(name, "") for name in added}, table, found[0][0]))
            continue
        what = " ".join(f"{name}={cells.get(name, '')}" for key in keys for name in key.ours)
        faults[what] = f"{what} ({'lines ' + ' and '.join(str(line) for line, _ in found) if found else 'no row'})"
        joined.append(replace(entry, fault=entry.fault or f"{table} does not have exactly one row for {faults[what]}."))
    if faults and not skip_bad:
        # A spreadsheet turns the plate 007 into 7, which the user sees only beside the other.
        others = sorted({row[name] for name in column_like(PLATE, theirs) for _, row in rows} - plates)
        hint = f" It has plates that no image has: {some([*map(repr, others)])}." if plates and others else ""
        raise UserError(
            f"{table} must have one row for each image, and does not for {some(list(faults.values()))}.{hint} "
            "Correct it, or pass --skip-bad to pack the rest."
        )
    unused = len({line for line, _ in rows} - used)
    on = ", ".join(name for key in keys for name in key.theirs)
    say(f"Joined {', '.join(added)} on {on}." + f" {unused:,} lines of {table} match no image." * bool(unused))
    return joined


def _cells(entry: Entry) -> Cells:
    own = {"path": entry.image, "label": entry.label, "split": entry.split, "group": entry.group}
    return {name: cell for name, cell in own.items() if cell} | entry.columns


def _with_cells(entry: Entry, cells: Cells, table: Path, line: int) -> Entry:
    """A `label`, `split` or `group` means what it does in a manifest."""
    own = {name.lower(): cell for name, cell in cells.items() if name.lower() in OWN_COLUMNS}
    try:
        split = split_in(own["split"]) if "split" in own else entry.split
        require(own.get("group") != "", "`group` is empty. Fill it in.")
    except UserError as error:
        raise UserError(f"{table}, line {line}: {error}") from None
    columns = entry.columns | {name: cell for name, cell in cells.items() if name.lower() not in OWN_COLUMNS}
    label, group = own.get("label") or entry.label, own.get("group", entry.group)
    return replace(entry, label=label, split=split, group=group, columns=columns)


def _keys(ours: Collection[str], theirs: Collection[str], table: Path) -> list[Key]:
    """Plates and wells under any of their usual names, and other columns by their own."""
    plates = column_like(PLATE, ours), column_like(PLATE, theirs)
    wells = [
        [name for name in well_columns(names) if name not in plate] or _row_and_column(names)
        for names, plate in zip((ours, theirs), plates, strict=True)
    ]
    keys = [Key(*plates)] * all(plates) + [Key(wells[0], wells[1], is_well=True)] * all(wells)
    for name in theirs:
        if not any(name in key.theirs for key in keys) and (own := find_column(name, ours)):
            keys.append(Key([own], [name], is_well=name in wells[1] or own in wells[0]))
    require(keys, f"{table} shares no column with the images, which have {', '.join(ours)}. Name one alike.")
    return keys


def _row_and_column(names: Collection[str]) -> list[str]:
    found = column_like(WELL_ROW, names) + column_like(WELL_COLUMN, names)
    return found if len(found) == 2 else []


def _read(table: Path, names: Collection[str], plates: Collection[str]) -> list[tuple[int, Cells]]:
    def is_key(name: str) -> bool:
        return bool(find_column(name, names) or column_like(f"{PLATE}|{WELL}|{WELL_ROW}", [name]))

    require(table.suffix.lower() not in (".xlsx", ".xls", ".ods"), f"{table} is a workbook. Save it as 'CSV UTF-8'.")
    if grids := find_grids(table, read_text(table)):
        return well_rows(table, grids, plates)
    return list(read_table(table, is_key, next(iter(column_like(WELL, names)), "path")))
