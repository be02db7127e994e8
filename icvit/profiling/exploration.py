"""What the explorer shows of a table: its rows on a map, their neighbours, and its plates."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from icvit.data.groups import column_like, image_paths, numbered
from icvit.errors import require
from icvit.inference.feature_tables import PREFIX, PROFILE_KEY, FeatureTable, as_text
from icvit.profiling.layout import ID, MOST_COLUMNS, Layout, Places, describe, members
from icvit.profiling.neighbours import Neighbours, nearest_rows
from icvit.profiling.projection import MAP_COMPONENTS, principal_components, tsne_map
from icvit.profiling.variance import explained, group_means

MAX_POINTS, LEAST_POINTS = 100_000, 4
NEIGHBOURS = 8
SEARCH_PRODUCTS = 10**12  # beyond so many, neighbours are sought among the leading components
# As in icvit.data.groups, and in the order in which they are tried.
TREATMENTS = ("treatment(name|id)?", "pert(urbation|iname|name|id)?", "compound(name|id)?|drug|gene(name)?", "label")
SITE = r"(site|field|fov)(id|index|number)?|number"


@dataclass
class Exploration:
    table: FeatureTable
    rows: np.ndarray  # those of the table that are shown, shuffled
    columns: dict[str, pa.ChunkedArray]  # their metadata
    values: np.ndarray  # (rows, features)
    places: Places
    treatment: list[str]  # the columns that name it
    settings: dict[str, Any]  # of `icvit profile`, if it wrote the table

    @classmethod
    def of(cls, table: FeatureTable) -> "Exploration":
        require(
            table.rows >= LEAST_POINTS, f"{table.path} has {table.rows} rows, too few for a map. Embed more images."
        )
        settings = table.record(PROFILE_KEY).get("settings", {})
        rows = np.random.default_rng(0).permutation(table.rows)[:MAX_POINTS]
        columns = {name: table.column(name).take(rows) for name in table.metadata}

        def kept(names: list[str]) -> list[str]:
            return [title for name in names if (title := PREFIX + name.removeprefix(PREFIX)) in columns]

        places = Places(*map(kept, settings["places"])) if settings else Places.of(table)
        usual = next((found for form in TREATMENTS if (found := column_like(form, columns))), [])
        values = _comparable(table, rows, as_it_is=bool(settings.get("controls")))
        return cls(table, rows, columns, values, places, kept(settings.get("match", [])) or usual, settings)

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.columns, self.places, len(self.rows))

    @cached_property
    def searched_width(self) -> int:
        return min(max(SEARCH_PRODUCTS // len(self.rows) ** 2, MAP_COMPONENTS), self.values.shape[1])

    @cached_property
    def components(self) -> np.ndarray:
        reduced = self.searched_width < self.values.shape[1]
        return principal_components(self.values, self.searched_width if reduced else MAP_COMPONENTS)

    def maps(self) -> dict[str, np.ndarray]:
        return {"t-SNE": tsne_map(self.components), "PCA": self.components[:, :2]}

    def neighbours(self) -> dict[str, Neighbours]:
        """By where they come from; the first is the default. Crops of one field overlap, and share its flaws."""
        noun, fields = self._fields()
        points = self.values if self.searched_width == self.values.shape[1] else self.components
        apart, anywhere = nearest_rows(points, fields, NEIGHBOURS)
        grouped = 1 < len(np.unique(fields)) < len(fields)
        return {f"other {noun}": apart, "anywhere": anywhere} if grouped else {"anywhere": anywhere}

    def _fields(self) -> tuple[str, np.ndarray]:
        if not self.settings and ID in self.columns:
            files = numbered(image_paths(pa.table({"id": as_text(self.columns[ID])})))[0]
            if files.max() + 1 < len(files):
                return "fields", files
        if not self.settings and (site := column_like(SITE, self.columns)):
            fields = self.places.numbers(self.columns, [*self.places.plate, *self.places.well, *site], len(self.rows))
            if fields.max() + 1 < len(fields):
                return "fields", fields
        return "wells", self.layout.wells

    @cached_property
    def grid(self) -> np.ndarray | None:
        return self.layout.grid(self.columns, self.places)

    def plates(self) -> dict[str, Any] | None:
        """The wells, and what can be drawn of each."""
        if self.grid is None:
            return None
        wells, first = self.layout.wells, np.unique(self.layout.wells, return_index=True)[1]
        means, normalised = group_means(self.values, wells), self.settings.get("controls")
        distances = np.sqrt(np.mean((means - (0 if normalised else np.median(means, axis=0))) ** 2, axis=1))
        counts = self.columns.get(f"{PREFIX}Object_Count")
        cells = np.bincount(wells, counts.to_numpy() if counts and pa.types.is_integer(counts.type) else None)
        return {
            "names": [describe(self.columns, self.places.plate, rows[0]) for rows in members(self.layout.plates)],
            "wellOf": wells,
            "plate": self.layout.plates[first],
            "row": self.grid[first, 0],
            "column": self.grid[first, 1],
            "measures": {
                f"distance from the {'controls' if normalised else 'median well'}": distances,
                "cells" if len(self.rows) == self.table.rows else "cells in the sample": cells,
            },
        }

    def shares(self) -> list[dict[str, Any]]:
        """Of the variance between wells, since the cells of a well are no independent evidence."""
        count = len(self.rows)
        treatments = self.places.numbers(self.columns, self.treatment, count)
        units = self.layout.wells * count + treatments
        first = np.unique(units, return_index=True)[1]
        factors = {"treatment": treatments, "plate": self.layout.plates}
        if self.grid is not None:
            factors |= {
                "row": self.grid[:, 0],
                "column": self.grid[:, 1],
                "well position": self.grid @ (MOST_COLUMNS, 1),
            }
        means, shares = group_means(self.values, units), []
        for name, factor in factors.items():
            if 1 < len(np.unique(factor)) < len(first):
                beside = treatments[first] if treatments.any() and name != "treatment" else None
                shares.append({"name": name} | explained(means, factor[first], beside)._asdict())
        return shares


def _comparable(table: FeatureTable, rows: np.ndarray, as_it_is: bool) -> np.ndarray:
    """(rows, features): z-scores, unless they are normalised already. A gap counts as the mean."""
    values, done = np.empty((len(rows), len(table.features)), np.float32), 0
    for block in table.blocks(rows):
        present = ~np.isnan(block)
        count = np.maximum(present.sum(axis=1, keepdims=True), 1)
        if not as_it_is:
            block -= block.sum(axis=1, keepdims=True, where=present, dtype=np.float64) / count
        block[~present] = 0
        spread = 1 if as_it_is else np.sqrt(np.square(block).sum(axis=1, keepdims=True) / count)
        values[:, done : done + len(block)] = (block / np.where(spread > 0, spread, 1)).T
        done += len(block)
    require(np.ptp(values, axis=0).any(), f"All rows of {table.path} have the same features. Check how it was made.")
    return values
