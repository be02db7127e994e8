"""Labelled rows: their classes, and the validation rows that choices are made on."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icvit.data.order import Stream, generator
from icvit.data.shards import Source
from icvit.errors import UserError, require

HELD_OUT_SHARE = 0.2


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


def classes_of(rows: pa.Table) -> list[str]:
    return sorted(rows["label"].unique().to_pylist())


def class_numbers(rows: pa.Table, classes: Sequence[str], source_name: str) -> np.ndarray:
    """(n,): each row's place in `classes`."""
    numbers = pc.index_in(rows["label"], pa.array(classes, pa.string()))
    if numbers.null_count:
        row = rows.filter(numbers.is_null()).slice(0, 1).to_pylist()[0]
        raise UserError(
            f"{source_name}: the class '{row['label']}' of '{row['id']}' is absent from training. "
            "Correct the label, or add train rows of that class."
        )
    return numbers.to_numpy().astype(np.int64)


def train_and_validation(source: Source, seed: int) -> tuple[pa.Table, pa.Table]:
    """The train and val splits or, where there is no val, train cut in two. Never the test split."""
    train = labelled_rows(source, "train")
    if source.count("val"):
        return train, labelled_rows(source, "val")
    held = hold_out(train, seed)
    require(
        held.any(),
        f"{source.name} has no val split, and too few train groups in each class to hold some out. Add a val split.",
    )
    return train.filter(~held), train.filter(held)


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
