"""Refusing to score rows whose labels the weights were trained on."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icvit.data.digests import varies
from icvit.data.groups import grouped_rows
from icvit.data.shards import Source, concatenated
from icvit.errors import UserError, require
from icvit.evaluation.config import EvalConfig, Split
from icvit.weights.first_release import InferredTrainRows
from icvit.weights.store import Weights


def learned_rows(weights: Weights, source: Source, rows: pa.Table) -> np.ndarray:
    """(n,) for `rows` of the source's identified table."""
    if weights.memory is None:
        return InferredTrainRows(weights, [source]).knows(source, rows)
    channels = {name for trained in weights.description.sources for name in trained.channel_names}
    return weights.memory.knows(source, rows, channels)


def has_learned_labels(weights: Weights) -> bool:
    return weights.memory is not None or weights.description.finetuned is not None


def require_unlearned(weights: Weights, source: Source, rows: pa.Table, what: str, remedy: str) -> None:
    if (learned := learned_rows(weights, source, rows)).any():
        raise UserError(
            f"{weights.address} has learned the labels of {learned.sum():,} of the {len(rows):,} {what} of "
            f"{source.name}, such as '{rows['id'][int(learned.argmax())]}', which would inflate the score. {remedy}"
        )


def scorable(weights: Weights, source: Source, split: Split, config: EvalConfig) -> Source:
    """The source, if the weights may be scored on it. Without a val split, the rows that they held out become one."""
    if not has_learned_labels(weights):
        return source
    rows = grouped_rows(source)
    train, validation, test = (rows.filter(pc.equal(rows["split"], name)) for name in ("train", "val", "test"))
    if config.folds or config.fractions:
        used = concatenated([train, validation]) if config.folds else train
        require_unlearned(
            weights, source, used, "rows for folds and fractions", "Use the weights that it started from."
        )
    if config.folds:
        return source
    if split == "test" or len(validation):
        remedy = "Score it on the set as it was split then, or finetune again on this one."
        require_unlearned(weights, source, test if split == "test" else validation, f"{split} rows", remedy)
        return source
    if not (learned := learned_rows(weights, source, train)).any():
        return source
    flat = ~varies(train["pixels"].fill_null(1).to_numpy())  # the memory cannot tell whether these were learned
    held = train.filter(~pc.is_in(train["group"], train["group"].filter(learned).unique()).to_numpy() & ~flat)
    require(
        len(held),
        f"{source.name} has no val split, and these weights were trained on all of its train rows, or on others of "
        "their groups. Score the test split, or finetune on a set with val rows.",
    )
    return _HeldOut(source, held["row"])


class _HeldOut(Source):
    """A source without a val split, some of whose train rows stand in for one."""

    def __init__(self, source: Source, held: pa.ChunkedArray) -> None:
        vars(self).update(vars(source))
        self.held = held

    def count(self, split: str | None = None) -> int:
        return super().count(split) + len(self.held) * {"train": -1, "val": 1}.get(split or "", 0)

    def _table(self, split: str | None, identified: bool) -> pa.Table:
        rows = super()._table("train" if split == "val" else split, identified)
        splits = pc.if_else(pc.is_in(rows["row"], self.held), "val", rows["split"])
        rows = rows.set_column(rows.column_names.index("split"), "split", splits)
        return rows.filter(pc.equal(splits, split)) if split else rows
