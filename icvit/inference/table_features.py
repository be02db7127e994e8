"""Features made elsewhere, joined to a source's rows by their ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from icvit.console import say_once
from icvit.data.groups import find_column, user_columns
from icvit.data.shards import Source, concatenated
from icvit.errors import UserError, listed, require
from icvit.inference.config import EmbedConfig, FeatureConfig
from icvit.inference.feature_tables import EMBED_KEY, PREFIX, FeatureTable, as_text
from icvit.inference.features import FeatureSource

ID = f"{PREFIX}id"


class TableFeatures(FeatureSource):
    mixed_scales = True

    def __init__(
        self, table: FeatureTable, source: Source, config: EmbedConfig, device: torch.device, labels: Sequence[str]
    ) -> None:
        """Columns named as the scored `labels` are no features."""
        super().__init__(source, config, device)
        self.table, path = table, table.path
        if (column := find_column(ID, table.metadata)) is None:
            raise UserError(
                f"{path} has no column {ID}. Add one with each row's id, such as {source.table()['id'][0]}."
            )
        self.ids = as_text(table.column(column)).combine_chunks()
        counts = pc.value_counts(self.ids.filter(pc.not_equal(self.ids, "")))
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1)).to_pylist()
        require(not repeated, f"{path} repeats {len(repeated):,} ids: {listed(repeated)}. Keep one row for each.")
        self.names = _measurements(table, source, labels)
        require(self.names, f"{path} has no features beside {listed(table.features)}.")
        unused = [name for name in table.schema.names if not name.lower().startswith((PREFIX.lower(), "__"))]
        if unused := sorted(set(unused) - set(self.names) - {column}):
            say_once(f"{path}: left out {len(unused):,} columns that are no measurements: {listed(unused)}.")

    def about(self) -> dict[str, Any]:
        """As the table records, if `icvit embed` wrote it."""
        record = self.table.record(EMBED_KEY)
        given = record.get("settings", {}).get("input", {})
        return {
            "features": str(self.table.path),
            "channels": record.get("data", {}).get("channels", []),
            "stats": record.get("stats", {}).get("origin"),
            "input_size": given.get("size"),
            "rgb": bool(given.get("rgb")),
            "images_per_s": None,
        }

    def joined(self, splits: Sequence[str], choice: FeatureConfig) -> Tensor:
        ids, path = concatenated(map(self.source.table, splits))["id"], self.table.path
        places = pc.index_in(ids, self.ids)
        missing = ids.filter(places.is_null()).to_pylist()
        require(
            not missing,
            f"{path} lacks {len(missing):,} of the {len(ids):,} rows of {self.source.name}: {listed(missing)}. "
            f"Its {ID} has ids such as {listed(self.ids[:1].to_pylist())}. Give every row its features.",
        )
        features, finite, empty, done = torch.empty(len(ids), len(self.names)), [], np.ones(len(ids), bool), 0
        for block in self.table.blocks(places.to_numpy(), self.names):
            absent = np.isnan(block)
            finite += (~absent.any(axis=1)).tolist()
            empty &= absent.all(axis=0)
            kept = block[~absent.any(axis=1)]
            kept -= np.median(kept, axis=1, keepdims=True)  # float32 holds neither a large offset nor a huge unit
            kept /= np.maximum(abs(kept).max(axis=1, keepdims=True), np.finfo(kept.dtype).tiny)
            features[:, done : done + len(kept)] = torch.from_numpy(kept.T)
            done += len(kept)
        blank = ids.filter(empty).to_pylist()
        require(
            not blank, f"{path} has no finite feature for {len(blank):,} rows: {listed(blank)}. Measure them again."
        )
        left_out = [name for name, sound in zip(self.names, finite, strict=True) if not sound]
        require(done, f"Every feature of {path} is missing or infinite in some row: {listed(left_out)}. Fill them in.")
        if left_out:
            say_once(
                f"{path}: left out {len(left_out):,} columns that are not finite in every row: {listed(left_out)}."
            )
        return features[:, :done]


def _measurements(table: FeatureTable, source: Source, labels: Sequence[str]) -> list[str]:
    """Without the columns that could give a row's class away, whatever its image shows."""
    targets = [*labels, *([source.manifest.target.column] if source.manifest.target else [])]
    scored = {find_column(name, table.features) for name in targets}
    packed = {find_column(name, table.features) for name in user_columns(source.table()) if name != "area"}

    def is_measured(name: str) -> bool:
        if name in scored:
            return False
        if name not in packed and not pa.types.is_integer(table.schema.field(name).type):
            return True
        values = table.column(name).drop_null().unique().to_numpy()
        counts_rows = len(values) == table.rows and values.min() in (0, 1) and np.ptp(values) == table.rows - 1
        return not (counts_rows or (name in packed and len(values) <= table.rows / 2))  # a plate, a site or a dose

    return list(filter(is_measured, table.features))
