"""The column that `--target` names: numbers to predict, or the paths of label rasters."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from icvit.data.groups import find_column
from icvit.errors import UserError, require, suggest
from icvit.packing.entries import Entry
from icvit.packing.listings.manifests import locate
from icvit.packing.options import Options
from icvit.packing.origins import Origin
from icvit.packing.readers.base import image_suffixes

MISSING = ("", "na", "n/a", "#n/a", "nan", "none", "null", "-")
NUMBER = re.compile(r"[-+\u2212]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?")
# By decimal mark. Thousands may be set apart by the other mark, by a space or by an apostrophe.
WRITTEN_WITH = {
    mark: re.compile(rf"[-+\u2212]?(\d*|[1-9]\d{{0,2}}([{other}'\s]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, other in (".,", ",.")
}
FEW_CLASSES = 20  # so many numbers may well be doses or grades


def with_targets(entries: list[Entry], options: Options, source: Path, remap: str | None) -> list[Entry]:
    """Each entry with its `target`. Paths are relative to the table `source`, or to that folder."""
    if options.target is None:
        return entries
    names = dict.fromkeys(name for entry in entries for name in entry.columns)
    where, name = f"{source}, --target {options.target}", find_column(options.target, [*names, "label"])
    if name is None:
        raise UserError(f"{where}: there is no such column. {suggest(options.target, [*names, 'label'])}")
    cells = [entry.columns.get(name, "") if name in names else entry.label or "" for entry in entries]
    filled = _filled(cells)
    require(filled, f"{where}: the column is empty. Fill it with numbers, or with the paths of label rasters.")
    targets: Mapping[str, float | Origin]
    try:
        if any(map(NUMBER.fullmatch, filled)):
            require(not options.binary, "--binary is for label rasters, and these are numbers. Leave it out.")
            targets = {cell: number for cell, number in _numbers(filled).items() if number != options.ignore}
            require(targets, "every number in it is ignored. Correct --ignore.")
        else:
            folder = str((source if source.is_dir() else source.parent).absolute())
            files = {cell: locate(cell.replace("\\", "/"), folder, remap) for cell in filled}
            require(
                any(Path(file.path).exists() for file in files.values()),
                f"'{next(iter(filled))}' is neither a number nor a file. Give plain numbers, or paths relative to the "
                "table (see --remap). Classes of whole images go in `label`, without --target.",
            )
            targets = files
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    return [
        replace(entry, target=targets.get(cell), label=entry.label if name in names else None)
        for entry, cell in zip(entries, cells, strict=True)
    ]


def why_not_classes(labels: Iterable[str | None]) -> str | None:
    """Measurements or file names would each become a class, with too few images to learn it from."""
    rows = _filled(label or "" for label in labels)
    if len(rows) < FEW_CLASSES // 2:
        return None
    begins = f"`label` holds {len(rows):,} different {{}}, such as {' and '.join(list(rows)[:2])}. Pass --target label"
    otherwise = "If each does name a class, pass --classes."
    if all(label.lower().endswith(image_suffixes()) for label in rows):
        return f"{begins.format('file names')} if these are label rasters. {otherwise}"
    if all(map(NUMBER.fullmatch, rows)) and _are_measurements(rows):
        return f"{begins.format('numbers')} to predict them as measurements. {otherwise}"
    return None


def _are_measurements(rows: Counter[str]) -> bool:
    """Classes recur. Where there are many they are whole numbers, and mostly counted from 0 or 1."""
    rare = sum(count == 1 for count in rows.values()) / len(rows)
    whole = {int(match[1]) for cell in rows if (match := re.fullmatch(r"(\d+)([.,]0{1,2})?", cell))}
    if len(rows) <= FEW_CLASSES:
        return not whole.issuperset(range(1, len(rows))) and rare > 0.8
    counted = len(whole) >= 0.9 * len(rows) and min(whole) <= 1 and max(whole) < 1.1 * len(whole)
    return not counted and (rare > 0.1 or len(rows) > 5 * FEW_CLASSES)


def _filled(cells: Iterable[str]) -> Counter[str]:
    return Counter({cell: count for cell, count in Counter(cells).items() if cell.lower() not in MISSING})


def _numbers(cells: Iterable[str]) -> dict[str, float]:
    """The whole column says which mark is the decimal one."""
    cells = list(cells)
    point, comma = ([_number(cell, mark) for cell in cells] for mark in WRITTEN_WITH)
    if None not in point and None not in comma:
        unclear = next((cell for cell in cells if "," in cell), None)
        require(not unclear, f"the comma in '{unclear}' could mark decimals or thousands. Use a point, or no mark.")
    best = min(point, comma, key=lambda numbers: numbers.count(None))
    wrong = cells[best.index(None)] if None in best else None
    require(not wrong, f"'{wrong}' is not a number as the others are. Write it like them, or leave the cell empty.")
    return {cell: number for cell, number in zip(cells, best, strict=True) if number is not None}


def _number(cell: str, decimal_mark: str) -> float | None:
    if not (NUMBER.fullmatch(cell) and WRITTEN_WITH[decimal_mark].fullmatch(cell)):
        return None
    plain = re.sub(rf"[^-+\deE{decimal_mark}]", "", cell.replace("\u2212", "-"))
    number = float(plain.replace(",", "."))
    return number if math.isfinite(number) else None
