"""Labelled rows: their classes, and the validation rows that choices are made on."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icvit.data.order import Sample, Stream, generator
from icvit.data.shards import Source
from icvit.errors import UserError, require

HELD_OUT_SHARE = 0.2
SEPARATOR = ";"  # between the labels of one image


def has_labels(source: Source) -> bool:
    labels = source.table("train")["label"]
    return labels.null_count < len(labels)


def labelled_rows(source: Source, split: str) -> pa.Table:
    rows = source.table(split)
    require(
        len(rows),
        f"{source.name} has no rows in the {split} split. Give its manifest a `split` column, "
        "or pack it with `icvit shards --split`.",
    )
    unlabelled = rows.filter(rows["label"].is_null())["id"]
    if len(unlabelled):
        raise UserError(
            f"{source.name}: {len(unlabelled)} of its {len(rows)} {split} rows have no label, such as "
            f"'{unlabelled[0]}'. Label them or leave them out."
        )
    return rows


def is_multi_label(rows: pa.Table) -> bool:
    return bool(pc.any(pc.match_substring(rows["label"], SEPARATOR)).as_py())


def classes_of(rows: pa.Table, multi_label: bool = False) -> list[str]:
    return sorted((_each_label(rows)[1] if multi_label else rows["label"]).unique().to_pylist())


def class_numbers(rows: pa.Table, classes: Sequence[str], source_name: str, multi_label: bool = False) -> np.ndarray:
    """(n,): each row's place in `classes`. For several labels a row, (n, classes): true for each."""
    owners, labels = _each_label(rows) if multi_label else (np.arange(len(rows)), rows["label"])
    numbers = pc.index_in(labels, pa.array(classes, pa.string()))
    if numbers.null_count:
        first = pc.index(numbers.is_null(), True).as_py()
        raise UserError(
            f"{source_name}: the class '{labels[first]}' of '{rows['id'][owners[first]]}' is absent from training. "
            "Correct the label, or add train rows of that class."
        )
    if not multi_label:
        return numbers.to_numpy().astype(np.int64)
    present = np.zeros((len(rows), len(classes)), bool)
    present[owners, numbers.to_numpy()] = True
    return present


def _each_label(rows: pa.Table) -> tuple[np.ndarray, pa.Array]:
    """Every label of every row, and the row that it belongs to."""
    lists = pc.split_pattern(rows["label"].combine_chunks(), SEPARATOR)
    labels = pc.utf8_trim_whitespace(lists.flatten())
    named = pc.not_equal(labels, "")
    return lists.value_parent_indices().filter(named).to_numpy(), labels.filter(named)


class TrainLabels:
    """The targets of a source's training rows, looked up by where a sample is stored."""

    def __init__(self, source: Source, rows: pa.Table, multi_label: bool) -> None:
        self.classes = classes_of(rows, multi_label)
        require(
            len(self.classes) > 1, f"{source.name} has the one class {self.classes}, which leaves nothing to learn."
        )
        self.targets = class_numbers(rows, self.classes, source.name, multi_label)
        self.starts = np.cumsum([0, *(shard.samples for shard in source.manifest.shards)])
        self.row_at = np.zeros(self.starts[-1], np.int64)
        self.row_at[self.starts[rows["shard"].to_numpy()] + rows["slot"].to_numpy()] = np.arange(len(rows))

    def of(self, samples: Sequence[Sample]) -> np.ndarray:
        return self.targets[self.row_at[[self.starts[sample.shard] + sample.slot for sample in samples]]]

    def balancing_weights(self) -> np.ndarray:
        """(classes,): weights that make every class count alike; for several labels, its positives and negatives."""
        if self.targets.ndim == 2:
            return (~self.targets).sum(axis=0).clip(min=1) / self.targets.sum(axis=0)
        return len(self.targets) / (len(self.classes) * np.bincount(self.targets))


def train_and_validation(source: Source, seed: int) -> tuple[pa.Table, pa.Table]:
    """The train and val splits or, where there is no val, train cut in two. Never the test split."""
    train = labelled_rows(source, "train")
    if source.count("val"):
        return train, labelled_rows(source, "val")
    held = checked_hold_out(train, seed, source.name)
    return train.filter(~held), train.filter(held)


def checked_hold_out(rows: pa.Table, seed: int, source_name: str) -> np.ndarray:
    held = hold_out(rows, seed)
    require(
        held.any(),
        f"{source_name} has no val split, and too few train groups in each class to hold some out. Add a val split.",
    )
    return held


def hold_out(rows: pa.Table, seed: int) -> np.ndarray:
    """(n,) true for about a fifth of each class. Groups stay whole, and every class keeps some rows."""
    labels = np.unique(rows["label"].to_numpy(), return_inverse=True)[1]
    groups = np.unique(pc.coalesce(rows["group"], rows["id"]).to_numpy(), return_inverse=True)[1]
    members = np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])
    totals = np.bincount(labels)
    taken, held = np.zeros_like(totals), np.zeros(len(rows), bool)
    for group in generator(seed, Stream.HOLDOUT).permutation(len(members)):
        present, counts = np.unique(labels[members[group]], return_counts=True)
        wanted = np.average(taken[present] / totals[present], weights=counts) < HELD_OUT_SHARE
        if wanted and (taken[present] + counts < totals[present]).all():
            taken[present] += counts
            held[members[group]] = True
    return held
