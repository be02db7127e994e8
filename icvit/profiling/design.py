"""What the user says of an experiment: which profiles are controls, and which are replicates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from icvit.console import say, some
from icvit.data.groups import column_like, numbered
from icvit.errors import UserError, require, suggest
from icvit.inference.feature_tables import FeatureTable, as_text, plain_name
from icvit.profiling.layout import Columns, Layout, Places, describe, members
from icvit.profiling.normalisation import LEAST_FOR_SPREAD

LEAST_CONTROLS = 2  # profiles on each plate
REPEATS = ("table", "(batch|experiment|screen|source|run)(id|name|number)?", "rep(licate)?(id|number)?")  # of a plate


@dataclass(frozen=True)
class Design:
    """In the table's own names of columns."""

    by: list[str]
    places: Places
    controls: list[tuple[str, str]]  # a column and its value; any of them makes a control
    match: list[str]
    plate_stated: bool  # the user then vouches for what is normalised together

    @classmethod
    def parse(
        cls,
        table: FeatureTable,
        by: str | Sequence[str],
        controls: Sequence[str],
        match: str | Sequence[str] | None,
        plate: str | None,
        well: str | None,
    ) -> "Design":
        pairs = []
        for typed in controls:
            column, equals, value = typed.partition("=")
            require(equals, f"--control {typed}: give a column and its value, such as treatment=DMSO.")
            pairs.append((table.find([column], "--control")[0], value.strip()))
        keys, matched = table.find(by, "--by"), table.find(match, "--match") if match else []
        return cls(keys, Places.of(table, plate, well), pairs, matched, bool(plate))  # a numbered plate is metadata now

    def check_plates_named_apart(self, table: FeatureTable) -> None:
        """Labs call a plate `1` in every batch. Taken for one plate, their differences would pass for effects."""
        where = [*self.places.plate, *self.places.well]
        repeats = [name for form in REPEATS for name in column_like(form, table.metadata) if name not in where]
        if self.plate_stated or not (self.places.well and repeats):
            return
        columns = {name: table.column(name) for name in (*where, *repeats)}
        wells = self.places.numbers(columns, where, table.rows)
        first = np.unique(wells, return_index=True)[1][wells]
        for name in repeats:
            values = numbered(as_text(columns[name]))[0]
            if len(odd := np.flatnonzero(values != values[first])):
                raise UserError(
                    f"The well {describe(columns, where, odd[0])} has the {plain_name(name)} "
                    f"'{describe(columns, [name], first[odd[0]])}' and also '{describe(columns, [name], odd[0])}'. If "
                    f"these are two plates, add {plain_name(name)} to --by and {self._ways_to_state(name)}"
                )

    def _ways_to_state(self, name: str) -> str:
        plate = [plain_name(column) for column in self.places.plate]
        together = f"pass --plate {plate[0]}" if plate else "add a column `plate`, and name it with --plate"
        return f"pass --plate {','.join([plain_name(name), *plate])}. If not, {together}."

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
        if not self.plate_stated:
            self._check_one_kind(shared, layout, controls)
        return controls

    def _check_enough(self, shared: Columns, layout: Layout, controls: np.ndarray) -> None:
        short = [
            f"{describe(shared, self.places.plate, rows[0]) or 'the plate'} has {controls[rows].sum()}"
            for rows in members(layout.plates)
            if controls[rows].sum() < LEAST_CONTROLS
        ]
        remedy = "Make a profile of each field, as with --by plate,well,site, or leave --control out."
        if not np.isin(layout.plates, layout.plates[controls]).all():
            remedy = "Check the plate map, name each kind of control with a --control, or remove that plate's rows."
        require(
            not short, f"--control: each plate needs {LEAST_CONTROLS} control profiles, but {some(short)}. {remedy}"
        )
        require(
            len(controls) >= LEAST_FOR_SPREAD,
            f"--control: {len(controls)} profiles are too few to measure a feature's spread, which takes "
            f"{LEAST_FOR_SPREAD}. {remedy}",
        )

    def _check_one_kind(self, shared: Columns, layout: Layout, controls: np.ndarray) -> None:
        """Against the controls of two cell lines or times, an inert drug on one of them would be significant."""
        for name in self.match:
            values = as_text(shared[name]).to_numpy()
            for rows in members(layout.plates):
                kinds = sorted({*values[rows[controls[rows]]]} & {*values[rows[~controls[rows]]]} - {""})
                if len(kinds) > 1:
                    raise UserError(
                        f"--match: the controls of one plate differ in '{plain_name(name)}' ({some(kinds)}), which "
                        f"would pass for an effect of every treatment. If each needs its own controls, "
                        f"{self._ways_to_state(name)}"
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
