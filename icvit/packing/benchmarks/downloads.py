"""Checks that a download is whole. A benchmark's score means nothing on a part of it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from icvit.errors import UserError, require
from icvit.packing.listings.tables import read_table


def expect(path: Path, advice: str) -> Path:
    require(path.is_file(), f"{path} is missing. {advice}")
    return path


def expect_all(paths: Sequence[str], table: Path) -> None:
    if missing := [path for path in paths if not Path(path).is_file()]:
        raise UserError(
            f"{len(missing):,} of the {len(paths):,} images in {table} are missing, such as {missing[0]}. "
            "Finish the download, or unpack it again."
        )


def expect_columns(table: Path, found: Sequence[str], needed: Sequence[str]) -> None:
    missing = [name for name in needed if name not in found]
    require(not missing, f"{table} has no column {', '.join(missing)}. Use the file as it was downloaded.")


def read_rows(table: Path, needed: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and cells."""
    line = 0
    for count, (line, row) in enumerate(read_table(table, needed.__contains__, needed[0])):
        if count == 0:
            expect_columns(table, list(row), needed)
        yield line, row
    require(line, f"{table} has no rows. Download it again.")
