"""`icvit predict` for classes and numbers: a row for every image, with the user's own columns."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from icvit import distributed
from icvit.commands.embed import deciding, fill, record_of
from icvit.commands.predict_request import PredictRequest
from icvit.console import say
from icvit.errors import require
from icvit.exporting.parts import PartedTable
from icvit.files import write_csv
from icvit.inference.encoders.base import Outputs

HEADER_BYTES = 2**20


class TableJob:
    """A CSV file is first written as a hidden Parquet one, whose parts outlast an interruption."""

    def __init__(self, request: PredictRequest) -> None:
        weights, out, overwrite = request.weights, request.out, request.overwrite
        predicted, self.as_csv = weights.description.target().outputs_noun, out.suffix.lower() == ".csv"
        require(
            self.as_csv or out.suffix == ".parquet",
            f"{weights.address} predicts {predicted}, which give a table. --out {out} must end in .parquet or .csv.",
        )
        if self.as_csv and out.exists():
            require(_is_ours(out), f"{out} exists and icvit did not write it. Choose another --out.")
            require(
                overwrite, f"{out} holds earlier predictions. Choose another --out, or replace it with --overwrite."
            )
        self.out, self.model = out, request.model_on_shards()
        record = record_of(weights.address, self.model) | {"holds": "predictions"}
        path = out.with_name(f".{out.name}.parquet") if self.as_csv else out
        self.table = PartedTable(path, record, partial(deciding, self.model), overwrite or self.as_csv)
        self.table.is_whole()

    def run(self) -> None:
        if not self.table.is_whole():
            fill(self.table, self.model, "Predicting", self._columns, prefix="")
        elif not self.as_csv:
            say(f"{self.out} already holds these predictions.")
            return
        if self.as_csv and distributed.rank() == 0:
            _write_csv(self.table.out, self.out)
            self.table.out.unlink()
        say(f"Wrote {self.model.source.count():,} rows to {self.out}")

    def _columns(self, outputs: Outputs) -> dict[str, pa.Array]:
        return {name: pa.array(values) for name, values in self.model.predicted_columns(outputs["logits"]).items()}


def _is_ours(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        names = file.readline(HEADER_BYTES).split(",")
    return names[0] == '"id"' and any(name.startswith('"prediction') for name in names)


def _write_csv(table: Path, out: Path) -> None:
    def cells(column: pa.Array) -> list[Any]:
        """float32 goes by way of its shortest text, or 0.1 would be written with 17 digits."""
        return (column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column).to_pylist()

    with pq.ParquetFile(table) as parts:
        rows = (row for part in parts.iter_batches() for row in zip(*map(cells, part.columns), strict=True))
        write_csv(out, itertools.chain([parts.schema_arrow.names], rows))
