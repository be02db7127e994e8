"""Where rows lie: on which plate, and in which well."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from icvit.data.groups import PLATE, column_like, numbered, well_columns, well_name
from icvit.inference.feature_tables import PREFIX, FeatureTable, as_text

ID = f"{PREFIX}id"
MOST_ROWS, MOST_COLUMNS = 32, 48  # of a plate

Columns = Mapping[str, pa.ChunkedArray]


class Places(NamedTuple):
    """The names of the columns that say where a row lies. Either list may be empty."""

    plate: list[str]
    well: list[str]

    @classmethod
    def of(cls, table: FeatureTable, plate: str | None = None, well: str | None = None) -> Self:
        """As the user names them, or else by their usual names."""
        usual = column_like(PLATE, table.metadata)
        return cls(
            table.find(plate, "--plate") if plate else usual,
            table.find(well, "--well")
            if well
            else [name for name in well_columns(table.metadata) if name not in usual],
        )

    def numbers(self, columns: Columns, names: Sequence[str], count: int) -> np.ndarray:
        """(count,): equal for rows that agree in the columns `names`, counted from 0 in their sorted order."""
        numbers = np.zeros(count, np.int64)
        for name in names:
            own, distinct = numbered(as_text(columns[name]))
            if name in self.well:  # A1 is A01, and sorts before A10
                keys = [sort_key(well_name(well)) for well in distinct.to_pylist()]
                own = np.unique(keys, return_inverse=True)[1][own]
            numbers = np.unique(numbers * len(distinct) + own, return_inverse=True)[1]
        return numbers


@dataclass(frozen=True)
class Layout:
    """A number for each row. Without columns for them, all rows share a plate and each is a well of its own."""

    plates: np.ndarray
    wells: np.ndarray  # differs between plates
    positions: np.ndarray | None  # the same for B2 of every plate

    @classmethod
    def of(cls, columns: Columns, places: Places, count: int) -> Self:
        plates = places.numbers(columns, [name for name in places.plate if name in columns], count)
        if not places.well or any(name not in columns for name in places.well):
            return cls(plates, np.arange(count), None)
        positions = places.numbers(columns, places.well, count)
        return cls(plates, np.unique(plates * count + positions, return_inverse=True)[1], positions)

    def grid(self, columns: Columns, places: Places) -> np.ndarray | None:
        """(rows, 2): the row and column on the plate, from 0. None unless all wells are named like B03."""
        if self.positions is None:
            return None
        first, spots = np.unique(self.positions, return_index=True)[1], []
        for parts in zip(*(as_text(columns[name].take(first)).to_pylist() for name in places.well), strict=True):
            if not (named := re.fullmatch(r"(a?)([a-z])(\d+)", well_name(*parts))):
                return None
            spots.append((26 * len(named[1]) + ord(named[2]) - ord("a"), int(named[3]) - 1))
        fits = all(row < MOST_ROWS and 0 <= column < MOST_COLUMNS for row, column in spots)
        return np.array(spots)[self.positions] if fits else None


def sort_key(name: str) -> str:
    """Puts 2 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def members(numbers: np.ndarray) -> list[np.ndarray]:
    """The rows that have each number, in the order of the numbers."""
    order = np.argsort(numbers, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else []


def describe(columns: Columns, names: Sequence[str], row: int) -> str:
    return "/".join(as_text(columns[name].slice(row, 1))[0].as_py() for name in names)
