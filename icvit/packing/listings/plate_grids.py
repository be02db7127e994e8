"""Plate maps drawn as the plate looks: numbers along the top and letters down the side."""

import itertools
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from icvit.data.groups import PLATE, WELL, WELL_ROW, column_like, well_name
from icvit.errors import require
from icvit.packing.listings.tables import Row, read_rows

# Three numbers, and a letter that starts the next row. It tells the delimiter.
TOP_LEFT = re.compile(r'([,;\t]) *"?\d+"? *\1 *"?\d+"? *\1 *"?\d.*\n[\s,;"]*[A-Za-z]"? *\1')
USUAL_COLUMN = "treatment"  # of a grid whose corner names none

Cells = dict[str, str]


class Grid(NamedTuple):
    corner: str
    numbers: list[str]
    rows: list[Row]  # each from its letter on


def find_grids(table: Path, text: str) -> list[Grid]:
    """None in a table that has a row for each well."""
    if not (top := TOP_LEFT.search(text)):
        return []
    grids, indent = list[Grid](), 0
    for (line, cells), (_, below) in itertools.pairwise([*read_rows(table, text, top[1]), (0, [""])]):
        side = next((place for place, cell in enumerate(below) if cell), 0)  # a grid may start in any column
        if re.fullmatch("[A-Za-z]", below[side]) and _is_top(cells[side:]):
            grids.append(Grid(cells[side], cells[side + 1 :], []))
            indent = side
        elif grids and re.fullmatch("[Aa]?[A-Za-z]", "".join(cells[indent : indent + 1])):
            grids[-1].rows.append((line, cells[indent:]))
    return grids


def _is_top(cells: list[str]) -> bool:
    numbers = [int(cell) for cell in cells[1:4] if re.fullmatch(r"\d\d?", cell)]
    counting = len(numbers) == 3 and numbers == [numbers[0] + step for step in range(3)]
    return counting and not re.fullmatch("[A-Za-z]", cells[0])


def well_rows(table: Path, grids: list[Grid], plates: Collection[str]) -> list[tuple[int, Cells]]:
    """A line and a row for each well. The corners name columns, or else plates, such as those of the images."""
    of_plates = any(grid.corner in plates or re.fullmatch(r"(?i)plate[\W_]*\d+", grid.corner) for grid in grids)
    wells: dict[tuple[str, str], tuple[int, Cells]] = {}
    for grid in grids:
        plate = _plate(grid.corner, plates) if of_plates else ""
        name = USUAL_COLUMN if of_plates else _column(grid.corner)
        for line, (letter, *cells) in grid.rows:
            require(
                not any(cells[len(grid.numbers) :]),
                f"{table}, line {line}: row {letter} is longer than the grid. Put cells with a comma in double quotes.",
            )
            for number, cell in zip(grid.numbers, cells, strict=False):
                if number.isdecimal() and cell:
                    well = well_name(letter, number)
                    row = wells.setdefault((plate, well), (line, {"plate": plate} if of_plates else {}))[1]
                    require(
                        name not in row,
                        f"{table}, line {line}: a second grid gives '{name}' of {letter}{number}. Write each grid's "
                        "plate, or what it holds, in its top left corner.",
                    )
                    row |= {"well": well, name: cell}
    return list(wells.values())


def _plate(corner: str, plates: Collection[str]) -> str:
    bare = re.sub(r"(?i)^plate[\W_]*", "", corner)
    return bare if bare in plates and corner not in plates else corner


def _column(corner: str) -> str:
    says_nothing = not re.search(r"\w", corner) or column_like(f"{PLATE}|{WELL}|{WELL_ROW}", [corner])
    return USUAL_COLUMN if says_nothing else corner
