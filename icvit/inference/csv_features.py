"""A CSV of features as people save it. It may be far larger than a manifest, so Arrow reads it."""

import csv
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from icvit.errors import UserError, first_line
from icvit.packing.listings.tables import find_header

HEAD_BYTES, BLOCK_BYTES = 2**22, 2**24
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def read_csv(path: Path, prefix: str) -> pa.Table:
    """Columns whose names start with `prefix` stay text. Others are numbers, if most of their cells are."""
    try:
        with pa.input_stream(path) as file:  # it unpacks .gz
            head = file.read(HEAD_BYTES).decode("utf-8-sig", errors="replace")
        skipped, delimiter = find_header(path, head, lambda name: _starts(name, prefix), f"{prefix}id")
        names = [name.strip() for name in next(csv.reader(head.splitlines()[skipped:], delimiter=delimiter))]
        names = [name or f"__{place}" for place, name in enumerate(names)]  # as pandas leaves its index
        table = arrow_csv.read_csv(
            path,
            arrow_csv.ReadOptions(skip_rows=skipped + 1, column_names=names, block_size=BLOCK_BYTES),
            arrow_csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=_skip_blank),
            arrow_csv.ConvertOptions(column_types={name: pa.string() for name in names if _starts(name, prefix)}),
        )
    except (pa.ArrowException, OSError) as error:
        cause = first_line(error)[:200]
        raise UserError(f"{path} is not a readable table ({cause}). Save it as Parquet, or as 'CSV UTF-8'.") from error
    key = next(name for name in names if _starts(name, prefix))
    table = table.filter(pc.not_equal(table.column(names.index(key)), key))  # tables pasted together repeat the header
    columns = [
        column if _starts(name, prefix) else _numbers(column, f"{path}: '{name}'")
        for name, column in zip(names, table.columns, strict=True)
    ]
    return pa.table(columns, names)


def _skip_blank(row: arrow_csv.InvalidRow) -> str:
    return "error" if row.text.strip() else "skip"


def _starts(name: str, prefix: str) -> bool:
    return name.lower().startswith(prefix.lower())


def _numbers(column: pa.ChunkedArray, where: str) -> pa.ChunkedArray:
    """A cell such as `#DIV/0!` is a missing number."""
    if not pa.types.is_string(column.type):
        return column
    text = pc.replace_substring(pc.utf8_trim_whitespace(column), "\N{MINUS SIGN}", "-")
    text = pc.replace_substring_regex(text, r"\pZ(\d{3})\b", r"\1")  # thousands set apart by spaces
    commas = text.filter(pc.match_substring_regex(text, r"^[+-]?[\d.]+,\d[\d.,eE+-]*$")).to_pylist()
    if commas:
        grouped = all(re.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", cell) for cell in commas)
        if grouped or pc.any(pc.match_substring(text, ".")).as_py():
            raise UserError(
                f"{where} has the number {commas[0]}, whose separators can be read in two ways. Save it plain."
            )
        text = pc.replace_substring(text, ",", ".")
    numeric = pc.match_substring_regex(text, NUMBER)
    return pc.if_else(numeric, text, None).cast(pa.float64()) if (pc.mean(numeric).as_py() or 0) > 0.5 else column
