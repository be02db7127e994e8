"""Cells to profiles: the median or mean of each feature over the cells of a field or a well."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icvit.console import progress
from icvit.errors import require
from icvit.inference.feature_tables import FeatureTable, as_text, plain_name
from icvit.profiling.layout import Places

STATISTICS = ("median", "mean")
TYPICAL_BY_FEATURES = 32  # evenly spaced ones choose a profile's typical cell


class Aggregation:
    def __init__(self, table: FeatureTable, by: Sequence[str], places: Places) -> None:
        self.table, self.places = table, places
        keys = {name: table.column(name) for name in by}
        for name, column in keys.items():
            empty = pc.sum(pc.equal(as_text(column), "")).as_py()
            require(not empty, f"--by: '{plain_name(name)}' is empty in {empty:,} rows of {table.path}. Fill it in.")
        self.groups = places.numbers(keys, by, table.rows)
        self.counts = np.bincount(self.groups)
        # Groups of one size lie side by side, so that one call sorts them all.
        self.order = np.lexsort((self.groups, self.counts[self.groups]))
        self.by_size = np.argsort(self.counts, kind="stable")

    def shared_columns(self) -> dict[str, pa.ChunkedArray]:
        """The metadata in which all cells of each profile agree."""
        first, shared = np.unique(self.groups, return_index=True)[1], {}
        for name in self.table.metadata:
            column = self.table.column(name)
            if name in self.places.well:
                values = self.places.numbers({name: column}, [name], len(column))
            else:
                values = as_text(column).combine_chunks().dictionary_encode().indices.to_numpy()
            if (values == values[first][self.groups]).all():
                shared[name] = column.take(first)
        return shared

    def features(self, statistic: str) -> np.ndarray:
        """(profiles, features) in float64. Missing values are passed over."""
        profiles, done = np.empty((len(self.counts), len(self.table.features))), 0
        with progress("Aggregating features", len(self.table.features)) as advance:
            for block in self.table.blocks(self.order):
                profiles[self.by_size, done : done + len(block)] = self._reduce(block, statistic).T
                done += len(block)
                advance(len(block))
        return profiles

    def typical_rows(self, profiles: np.ndarray) -> np.ndarray:
        """(profiles,): the cell that is closest to each."""
        chosen = range(0, profiles.shape[1], -(-profiles.shape[1] // TYPICAL_BY_FEATURES))
        blocks = self.table.blocks(np.arange(self.table.rows), [self.table.features[number] for number in chosen])
        distances = np.zeros(self.table.rows)
        for number, values in zip(chosen, (values for block in blocks for values in block), strict=True):
            gaps = np.abs(values - profiles[self.groups, number])
            usual = np.nan_to_num(gaps).mean() or 1
            distances += np.nan_to_num(gaps / usual, nan=10)
        return np.lexsort((distances, self.groups))[np.cumsum(self.counts) - self.counts]

    def _reduce(self, block: np.ndarray, statistic: str) -> np.ndarray:
        """(features, cells) -> (features, profiles by size)."""
        parts, start = [], 0
        for size, groups in zip(*np.unique(self.counts, return_counts=True), strict=True):
            cells = block[:, start : start + size * groups].reshape(len(block), groups, size)
            parts.append(_median(cells) if statistic == "median" else _mean(cells))
            start += size * groups
        return np.concatenate(parts, axis=1)


def _median(cells: np.ndarray) -> np.ndarray:
    """Over the last axis, which it sorts in place. NumPy's vectorised sort is several times faster than its median."""
    cells.sort()
    present = np.full((*cells.shape[:-1], 1), cells.shape[-1])
    gappy = np.isnan(cells[..., -1])  # NaN sorts last
    present[gappy] -= np.isnan(cells[gappy]).sum(axis=-1, keepdims=True)
    low, high = (np.take_along_axis(cells, place, -1)[..., 0] for place in ((present - 1) // 2, present // 2))
    return (low.astype(np.float64) + high) / 2


def _mean(cells: np.ndarray) -> np.ndarray:
    present = ~np.isnan(cells)
    with np.errstate(invalid="ignore"):
        return cells.sum(axis=-1, dtype=np.float64, where=present) / present.sum(axis=-1)
