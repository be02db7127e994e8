"""Several tables read as one, as when each plate was embedded or measured apart."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from icvit.console import some
from icvit.errors import require
from icvit.inference.feature_tables import PREFIX, FeatureTable, as_text
from icvit.profiling.layout import ID

TABLE = f"{PREFIX}table"  # the added column, which says where each row came from


def open_tables(paths: Sequence[Path]) -> FeatureTable:
    require(paths, "Name a table of features, such as `icvit embed` writes.")
    require(len({path.resolve() for path in paths}) == len(paths), "A table is named twice. Name each once.")
    tables = [FeatureTable(path) for path in paths]
    return StackedTables(tables) if len(tables) > 1 else tables[0]


class StackedTables(FeatureTable):
    """Metadata that a table lacks is empty in its rows. Ids are left out, as each table's are of other shards."""

    def __init__(self, tables: Sequence[FeatureTable]) -> None:
        first, features = tables[0], dict.fromkeys(name for table in tables for name in table.features)
        for table in tables:
            _check_alike(first, table, features)
        self.tables, self.rows, self.schema = tables, sum(table.rows for table in tables), first.schema
        self.path, self.features = Path(f"{first.path} (and {len(tables) - 1} more)"), list(features)
        names = dict.fromkeys([TABLE, *(name for table in tables for name in table.metadata)])
        self.metadata = [name for name in names if name != ID and name not in features]
        stems = [table.path.stem for table in tables]
        self.titles = stems if len(set(stems)) == len(stems) else [str(table.path) for table in tables]

    def shards(self) -> None:
        return None

    def _read(self, names: Sequence[str]) -> pa.Table:
        if names[0] in self.features:
            parts = [table._read(names) for table in self.tables]
            return pa.table({name: _stacked([part[name] for part in parts], numbers=True) for name in names})
        return pa.table({name: _stacked(self._metadata(name), numbers=False) for name in names})

    def _metadata(self, name: str) -> list[pa.ChunkedArray]:
        if name == TABLE:
            each = zip(self.titles, self.tables, strict=True)
            return [pa.chunked_array([pa.repeat(title, table.rows)]) for title, table in each]
        return [
            table.column(name) if name in table.schema.names else pa.chunked_array([pa.nulls(table.rows)])
            for table in self.tables
        ]


def _stacked(parts: list[pa.ChunkedArray], numbers: bool) -> pa.ChunkedArray:
    if len({part.type for part in parts}) > 1:
        parts = [pa.chunked_array([part.to_numpy().astype(np.float64)]) if numbers else as_text(part) for part in parts]
    return pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)


def _check_alike(first: FeatureTable, other: FeatureTable, features: Iterable[str]) -> None:
    empty = (field.name for field in other.schema if pa.types.is_null(field.type))  # as a CSV's column of NaN is read
    lacking = sorted({*features} - {*other.features, *empty})
    require(not lacking, f"{other.path} lacks the features {some(lacking)}. Embed or measure all plates alike.")
    ours, theirs = _recipe(first), _recipe(other)
    differing = [key for key in ours if key in theirs and ours[key] != theirs[key]]
    require(
        not differing,
        f"{first.path} and {other.path} were embedded with different {' and '.join(differing)}, so their features "
        "cannot be compared. Embed all plates alike.",
    )


def _recipe(table: FeatureTable) -> dict[str, Any]:
    """What must be equal for features of one name to mean the same. It is known only of icvit's tables."""
    if not (record := table.embedding()):
        return {}
    settings = {key: record["settings"].get(key) for key in ("input", "features")}
    channels = sorted(record["data"]["channels"])
    return {"weights": record["weights"]["fingerprint"], "channels": channels, "settings": settings}
