"""What the user says of an experiment: which profiles are controls, and which are replicates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from icvit.console import say, some
from icvit.data.groups import numbered
from icvit.errors import UserError, require, suggest
from icvit.inference.feature_tables import FeatureTable, as_text, plain_name
from icvit.profiling.layout import Columns, Layout, Places, describe, members
from icvit.profiling.normalisation import LEAST_FOR_SPREAD

LEAST_CONTROLS = 2  # profiles on each plate


@dataclass(frozen=True)
class Design:
    """In the table's own names of columns."""

    by: list[str]
    places: Places
    controls: list[tuple[str, str]]  # a column and its value; any of them makes a control
    match: list[str]

    @classmethod
    def parse(
        cls,
        table: FeatureTable,
        by: str | Sequence[str],
        controls: Sequence[str],
        match: str | Sequence[str] | None,
        places: Places,
    ) -> "Design":
        pairs = []
        for typed in controls:
            column, equals, value = typed.partition("=")
            require(equals, f"--control {typed}: give a column and its value, such as treatment=DMSO.")
            pairs.append((table.find([column], "--control")[0], value.strip()))
        return cls(table.find(by, "--by"), places, pairs, table.find(match, "--match") if match else [])

    def check_shared(self, shared: Columns) -> None:
        """Each profile must have one value in every column that says what it is."""
        wanted = dict.fromkeys(self.match, "--match") | {column: "--control" for column, _ in self.controls}
        for name, option in wanted.items():
            require(
                name in shared,
                f"{option}: the cells of one profile differ in '{plain_name(name)}'. Check the plate map, or add the "
                "column to --by.",
            )
        if self.controls or any(name in self.by for name in self.places.well):
            for name in self.places.plate:
                require(name in shared, f"--by would mix the cells of several plates. Add {plain_name(name)} to it.")

    def control_rows(self, shared: Columns, layout: Layout) -> np.ndarray:
        """(profiles,) bool. Capitals do not matter."""
        controls = np.zeros(len(layout.plates), bool)
        for name, value in self.controls:
            values = as_text(shared[name])
            own = pc.equal(pc.utf8_lower(values), value.lower()).to_numpy()
            if not own.any():
                known = values.unique().to_pylist()
                hint = suggest(value, known if len(known) <= 200 else sorted(known)[:200])
                raise UserError(f"--control: no row has '{value}' in '{plain_name(name)}'. {hint}")
            controls |= own
        self._check_enough(shared, layout, controls)
        return controls

    def _check_enough(self, shared: Columns, layout: Layout, controls: np.ndarray) -> None:
        short = [
            f"{describe(shared, self.places.plate, rows[0]) or 'the plate'} has {controls[rows].sum()}"
            for rows in members(layout.plates)
            if controls[rows].sum() < LEAST_CONTROLS
        ]
        remedy = "Make a profile of each field, as with --by plate,well,site, or leave --control out."
        require(
            not short, f"--control: each plate needs {LEAST_CONTROLS} control profiles, but {some(short)}. {remedy}"
        )
        require(
            len(controls) >= LEAST_FOR_SPREAD,
            f"--control: {len(controls)} profiles are too few to measure a feature's spread, which takes "
            f"{LEAST_FOR_SPREAD}. {remedy}",
        )

    def treatments(self, shared: Columns, controls: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """Each profile's place among the treatments' names, or -1 for a control or an empty cell."""
        parts = [as_text(shared[name]) for name in self.match]
        treated = pc.not_equal(parts[0], "").to_numpy() & ~controls
        numbers = np.full(len(controls), -1)
        numbers[treated], distinct = numbered(pc.binary_join_element_wise(*parts, " / ").filter(treated))
        names, first = distinct.to_pylist(), dict[str, str]()
        if twins := [
            f"'{first[key]}' and '{name}'" for name in names if first.setdefault(key := name.lower(), name) != name
        ]:
            say(f"These differ only in capitals, and count as two treatments: {some(twins)}.")
        return numbers, names
