"""A table of features. Parquet is read some columns at a time, so that it need not fit in memory."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from icvit.data.groups import find_column
from icvit.errors import UserError, require, suggest
from icvit.inference.csv_features import read_csv

PREFIX = "Metadata_"
MARKED = re.compile(f"(Image_)?{PREFIX}", re.I)  # the longer form is that of CellProfiler's databases
EMBED_KEY, PROFILE_KEY = b"icvit", b"icvit.profile"  # of the records in tables of features and of profiles
SHARDS_KEY = b"icvit.shards"
# These tell a row's class or its place in the table, and nothing about its image.
BOOKKEEPING = re.compile(
    r"label|split|group|fold|id|index|level_\d+|unnamed: \d+"
    r"|.*((image|table|object_?|group_)number|group_(index|length)|executiontime_|moduleerror_).*|(.*_)?parent_.*",
    re.I,
)
VALUES_AT_A_TIME = 2**25


class FeatureTable:
    """Numeric columns are features, unless they start with `Metadata_` or are bookkeeping. The rest describe rows."""

    def __init__(self, path: Path, held: Any = None) -> None:
        """A Parquet or CSV file. With a table or data frame that is `held` in memory, `path` only names that."""
        if held is None:
            require(path.is_file(), f"{path} is not a file. Name a table of features, such as `icvit embed` writes.")
            held = read_csv(path, PREFIX) if {".csv", ".tsv", ".txt"} & {*map(str.lower, path.suffixes[-2:])} else None
        try:
            self.file = pq.ParquetFile(path if held is None else _as_parquet(held))
        except (pa.ArrowException, TypeError) as error:
            if held is not None:
                raise UserError(f"{path} is no data frame with one type in each column ({error}).") from error
            raise UserError(f"{path} is not a Parquet table ({error}). Name a .parquet or a .csv file.") from error
        self.path, self.rows, self.schema = path, self.file.metadata.num_rows, self.file.schema_arrow
        fields = [field for field in self.schema if not (field.name.startswith("__") or _is_opaque(field.type))]
        require(len({field.name for field in fields}) == len(fields), f"{path} repeats a column's name. Rename one.")
        # Where no column is marked as metadata, whole numbers are far more often sites and plates than measurements.
        marked = {field.name for field in fields if MARKED.match(field.name)}
        types = {field.name: field.type for field in fields if field.name not in marked}
        types = {name: kind for name, kind in types.items() if not BOOKKEEPING.fullmatch(name)}
        numbers = [
            name for name, kind in types.items() if pa.types.is_floating(kind) or (marked and pa.types.is_integer(kind))
        ]
        # Beside measurements, true and false mark controls and flaws. Alone, they are a one-hot code.
        self.features: list[str] = numbers or [name for name, kind in types.items() if pa.types.is_boolean(kind)]
        chosen = set(self.features)
        self.metadata: list[str] = [field.name for field in fields if field.name not in chosen]
        require(self.rows, f"{path} has no rows. Embed some images first.")
        require(self.features, f"{path} has no features: numeric columns whose names do not start with {PREFIX}.")

    def record(self, key: bytes) -> dict[str, Any]:
        """What icvit noted under `key` when it wrote the table, if it did."""
        return dict(json.loads((self.schema.metadata or {}).get(key, b"{}")))

    def embedding(self) -> dict[str, Any]:
        """The record of `icvit embed`, which profiles take over from their cells."""
        return self.record(EMBED_KEY) or dict(self.record(PROFILE_KEY).get("embedding", {}))

    def shards(self) -> Path | None:
        """Where the embedded images lay."""
        way = (self.schema.metadata or {}).get(SHARDS_KEY)
        return self.path.resolve().parent / os.fsdecode(way) if way else None

    def find(self, typed: str | Sequence[str], option: str) -> list[str]:
        """The columns that the user means by `a,b`. One that is named so is no feature."""
        found = []
        for name in map(str.strip, typed.split(",") if isinstance(typed, str) else typed):
            column = find_column(name, self.metadata) or find_column(name, self.features)
            if column is None:
                known = [known.removeprefix(PREFIX) for known in self.metadata]
                raise UserError(f"{option}: {self.path} has no column '{name}'. {suggest(name, known)}")
            if column in self.features:
                self.features.remove(column)
                self.metadata.append(column)
            found.append(column)
        require(found, f"{option} is empty. Name a column of {self.path}.")
        return list(dict.fromkeys(found))

    def column(self, name: str) -> pa.ChunkedArray:
        column = self._read([name])[0]
        return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column

    def blocks(self, rows: np.ndarray, names: Sequence[str] | None = None) -> Iterator[np.ndarray]:
        """(some features, len(rows)) each, with NaN for what is missing or infinite."""
        names, step = names or self.features, max(VALUES_AT_A_TIME // self.rows, 1)
        for start in range(0, len(names), step):
            columns = self._read(names[start : start + step]).columns
            wide = any(column.type.bit_width > 32 or pa.types.is_integer(column.type) for column in columns)
            block = np.empty((len(columns), len(rows)), np.float64 if wide else np.float32)
            for values in block:
                columns.pop(0).to_numpy().astype(block.dtype, copy=False).take(rows, out=values, mode="clip")
                values[np.isinf(values)] = np.nan
            yield block

    def _read(self, names: Sequence[str]) -> pa.Table:
        try:
            return self.file.read(list(names)).select(list(names))
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{self.path} is damaged ({error}). Copy it or write it again.") from error


def _is_opaque(kind: pa.DataType) -> bool:
    return bool(pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _as_parquet(table: Any) -> pa.BufferReader:
    file = pa.BufferOutputStream()
    pq.write_table(pa.table(table), file, compression="none", use_dictionary=False, write_statistics=False)
    return pa.BufferReader(file.getvalue())


def shards_note(shards: Path | None, table: Path) -> dict[bytes, bytes]:
    """The way from a table to its local shards, which holds when both are moved."""
    if shards and shards.is_dir():
        return {SHARDS_KEY: os.fsencode(os.path.relpath(shards.resolve(), table.resolve().parent))}
    return {}


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Empty where a value is missing."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    return pc.utf8_trim_whitespace(column.cast(pa.string())).fill_null("")


def plain_name(column: str) -> str:
    return column.removeprefix(PREFIX)
