"""Tables as people save them. Every cell stays the text that was typed."""

import csv
import io
import itertools
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from icvit.errors import UserError, require
from icvit.packing import limits

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50  # titles and notes may stand above it

Row = tuple[int, list[str]]  # its line number and cells


def read_table(path: Path, is_key: Callable[[str], object], key: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and cells. The header is the first line with a name that `is_key`, such as `key`."""
    text = read_text(path)
    skipped, delimiter = find_header(path, text, is_key, key)
    rows = read_rows(path, text, delimiter, skipped)
    header = next(rows)[1]
    names = [name.casefold() for name in header if name]
    for name in names:
        require(names.count(name) == 1, f"{path} has two columns named '{name}'. Rename one.")
    needed = max(index for index, name in enumerate(header) if name) + 1
    for line, cells in rows:
        if cells != header:  # tables pasted together repeat their header
            require(
                len(cells) >= needed and not any(cells[needed:]),
                f"{path}, line {line}: there are {len(cells)} cells and the header names {needed}. Give every "
                f"column a name and a cell, and put cells that contain {delimiter!r} in double quotes.",
            )
            yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def read_rows(path: Path, text: str, delimiter: str, skipped: int = 0) -> Iterator[Row]:
    """Those that are not empty."""
    lines = itertools.islice(io.StringIO(text), skipped, None)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        yield from ((skipped + rows.line_num, cells) for cells in map(_clean, rows) if any(cells))
    except csv.Error as error:
        raise UserError(f"{path}, line {skipped + rows.line_num}: {error}. Check the quotes up to there.") from error


def read_text(path: Path) -> str:
    require(
        path.stat().st_size <= limits.TABLE_BYTES,
        f"{path} is above the limit of {limits.TABLE_BYTES >> 20} MiB for a table. Pack it in parts, with --append.",
    )
    not_text = f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'."
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(not_text) from None
    require("\0" not in text, not_text)
    return text


def find_header(path: Path, text: str, is_key: Callable[[str], object], key: str) -> tuple[int, str]:
    """The lines above the header, and the delimiter."""
    for number, line in enumerate(itertools.islice(io.StringIO(text), HEADER_WITHIN_LINES)):
        splits = {mark: [name.strip().strip('"').strip() for name in line.split(mark)] for mark in DELIMITERS}
        if fitting := [mark for mark, names in splits.items() if any(map(is_key, names))]:
            return number, max(fitting, key=lambda mark: len(splits[mark]))
    first = text.lstrip().partition("\n")[0][:80]
    raise UserError(f"{path} has no `{key}` column (it begins with {first!r}). Add a header row that names one.")


def _clean(cells: list[str]) -> list[str]:
    return [cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell).strip() for cell in cells]
