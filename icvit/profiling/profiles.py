"""The steps from cells to scored profiles, in order."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from icvit.console import say, some
from icvit.errors import UserError, require
from icvit.inference.feature_tables import PREFIX, PROFILE_KEY, FeatureTable, plain_name
from icvit.profiling.aggregation import Aggregation
from icvit.profiling.caveats import confounded_positions, too_few_wells
from icvit.profiling.design import Design
from icvit.profiling.layout import ID, Columns, Layout, describe
from icvit.profiling.normalisation import LEAST_TO_SPARE, normalise, spare_controls
from icvit.profiling.ranking import Result, Screen, rank_treatments


@dataclass
class Profiles:
    """Made from a table of cells. Its methods are the steps, and each adds to `added` and `result`."""

    design: Design
    shared: Columns  # the cells' own metadata
    layout: Layout
    controls: np.ndarray  # (profiles,) bool
    values: np.ndarray  # (profiles, features)
    features: list[str]
    added: dict[str, pa.Array]  # icvit's metadata, without the prefix
    result: Result = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        self.notes.append(text)
        say(text)

    def normalise(self, whiten: bool, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the profiles to score, and which of them are the controls to score against."""
        raw, plates, nothing = self.values, self.layout.plates, np.zeros(len(self.values), bool)
        spare = spare_controls(self.layout, self.controls, seed) if whiten or self.design.match else nothing
        sparse = ~np.isin(plates, plates[spare])  # the rows of plates that can spare none
        fitted, whiten_on = spare | self.controls & sparse, spare if whiten else nothing
        self.values, kept, shrinkage = normalise(raw, plates, fitted, whiten_on)
        self._keep(kept)
        if whiten and shrinkage is None:
            self.note(f"Not whitened: that takes a plate with {LEAST_TO_SPARE} control wells.")
        self.added["role"] = pa.array(np.select([fitted, self.controls], ["fit", "control"], "treatment"))
        self.result |= {"controls": int(self.controls.sum()), "fit_controls": int(fitted.sum()), "shrinkage": shrinkage}
        wells = np.unique(self.layout.wells[self.controls], return_index=True)[1]
        if lone := np.sum(np.bincount(plates[self.controls][wells]) == 1):
            self.note(f"On {lone:,} plates the controls are fields of one well, whose own quirks shift every profile.")
        if not (self.design.match and sparse.any()):
            return self.values, self.controls & ~spare
        self.note(
            f"With fewer than {LEAST_TO_SPARE} control wells, a plate has none to hold out. For the scores, such a "
            "plate is centred on all its wells."
        )
        return normalise(raw, plates, spare | sparse, whiten_on).values, self.controls & ~spare

    def _keep(self, kept: np.ndarray) -> None:
        require(kept.any(), "No feature varies among the controls of every plate. Check that they are not copies.")
        if dropped := [name for name, keep in zip(self.features, kept, strict=True) if not keep]:
            self.note(f"Dropped {len(dropped):,} features that have gaps, or no spread on some plate: {some(dropped)}.")
        self.features = [name for name, keep in zip(self.features, kept, strict=True) if keep]
        self.result["dropped_features"] = dropped

    def score(self, values: np.ndarray, rivals: np.ndarray | None, seed: int) -> None:
        treatments, names = self.design.treatments(self.shared, self.controls)
        whole = np.isfinite(values).all(axis=0)
        require(whole.any(), "--match: every feature is missing in some profile. Remove the rows that have none.")
        if not whole.all():
            self.note(f"The scores leave out {np.sum(~whole):,} features that have gaps.")
        screen = Screen(values if whole.all() else values[:, whole], self.layout, treatments, names, rivals)
        if (ranked := rank_treatments(screen, across_plates=False, seed=seed)) is None:
            raise UserError(
                f"--match {','.join(map(plain_name, self.design.match))}: no treatment has two wells, and others on "
                "its plates to be told from. Name a column that replicates share, or leave --match out."
            )
        self.result |= ranked | {"against": "other treatments" if rivals is None else "controls"}
        self.result["across_plates"] = rank_treatments(screen, across_plates=True, seed=seed)
        entries = {entry["treatment"]: entry for entry in ranked["treatments"]}
        for key in ("map", "q"):
            each = np.array([entries[name][key] if name in entries else np.nan for name in names] + [np.nan])
            self.added[key] = pa.array(each[treatments], from_pandas=True)
        self.result["unscored"] = [name for name in names if name not in entries]
        self._note_limits(treatments)

    def _note_limits(self, treatments: np.ndarray) -> None:
        if unnamed := np.sum((treatments < 0) & ~self.controls):
            self.note(
                f"{unnamed:,} profiles are not scored, as '{plain_name(self.design.match[0])}' is empty for them."
            )
        if unscored := self.result["unscored"]:
            self.note(f"Not scored, for want of a second well or of rivals on their plates: {some(unscored)}.")
        grid = self.layout.grid(self.shared, self.design.places)
        for text in (*too_few_wells(self.result), *confounded_positions(self.layout, grid, treatments, self.controls)):
            self.note(text)

    def table(self) -> pa.Table:
        """As pycytominer and copairs expect: every column but the features starts with `Metadata_`."""
        columns, added = {}, {PREFIX + name: column for name, column in self.added.items()}
        for name, column in self.shared.items():
            title = PREFIX + plain_name(name)
            while title in columns or title in added:
                title += "_"
            columns[title] = column
        return pa.table(columns | added | dict(zip(self.features, self.values.T, strict=True)))


def make_profiles(table: FeatureTable, design: Design, statistic: str, whiten: bool, seed: int) -> Profiles:
    normalised = table.record(PROFILE_KEY).get("settings", {}).get("controls")
    require(
        not (normalised and design.controls),
        f"{table.path} was fitted on its controls already, so none can be held out. Profile the table of cells.",
    )
    profiles = _aggregated(table, design, statistic)
    scored, rivals = profiles.normalise(whiten, seed) if design.controls else (profiles.values, None)
    if design.match:
        if not design.controls and not normalised:
            profiles.note("Without --control, the features are scored as they are, with their plates' effects.")
        profiles.score(scored, rivals, seed)
    sizes = {"cells": table.rows, "profiles": len(profiles.values), "features": len(profiles.features)}
    profiles.result = sizes | profiles.result | {"notes": profiles.notes}
    return profiles


def _aggregated(table: FeatureTable, design: Design, statistic: str) -> Profiles:
    """Mistakes in the design show before any feature is read."""
    design.check_plates_named_apart(table)
    cells = Aggregation(table, design.by, design.places)
    shared = cells.shared_columns()
    design.check_shared(shared)
    layout = Layout.of(shared, design.places, len(cells.counts))
    controls = design.control_rows(shared, layout) if design.controls else np.zeros(len(cells.counts), bool)
    values, added = cells.features(statistic), {"Object_Count": pa.array(cells.counts)}
    gaps = np.isnan(values)
    usual = gaps.mean(axis=0) <= 0.5
    require(usual.any(), f"{table.path}: every feature is missing in most profiles. Check how it was measured.")
    # A gap drops a feature for all, so one failed well could take most features away.
    if failed := [describe(shared, design.by, int(row)) for row in np.flatnonzero(gaps[:, usual].mean(axis=1) > 0.5)]:
        raise UserError(f"{table.path}: most features are missing in every cell of {some(failed)}. Remove those rows.")
    if ID in table.metadata:
        added["typical_id"] = table.column(ID).take(cells.typical_rows(values))
    profiles = Profiles(design, shared, layout, controls, values, list(table.features), added)
    if (design.controls or design.match) and not design.places.plate:
        profiles.note("No column is named like a plate, so all rows count as one. Name it with --plate.")
    if design.match and not design.places.well:
        profiles.note("No column is named like a well, so each profile counts as one. Name it with --well.")
    return profiles
