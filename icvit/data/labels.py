"""Labelled rows: their classes, and the validation rows that choices are made on."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icvit.data.dealing import deal
from icvit.data.groups import grouped_rows
from icvit.data.order import Stream, generator
from icvit.data.shards import Source, each_label
from icvit.errors import UserError, require

HELD_OUT_SHARE = 0.2


def has_labels(source: Source) -> bool:
    labels = source.table("train")["label"]
    return labels.null_count < len(labels)


def labelled_rows(source: Source, split: str, among: pa.Table | None = None) -> pa.Table:
    """`among` has all of the source's rows, where the caller has read them already."""
    rows = source.table(split) if among is None else among.filter(pc.equal(among["split"], split))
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


def train_and_validation(source: Source, seed: int, first_release: bool = False) -> tuple[pa.Table, pa.Table]:
    """The train and val splits or, where there is no val, train cut in two. Never the test split."""
    if source.count("val"):
        return labelled_rows(source, "train"), labelled_rows(source, "val")
    train = labelled_rows(source, "train", None if first_release else grouped_rows(source))
    held = _first_hold_out(train, seed) if first_release else hold_out_to_choose(train, seed, source.name)
    return train.filter(~held), train.filter(held)


def hold_out(rows: pa.Table, seed: int, groups: str = "group") -> np.ndarray:
    """(n,) true for about a fifth of each class's groups. Every class keeps some rows."""
    return deal(rows[groups], rows["label"], (1 - HELD_OUT_SHARE, HELD_OUT_SHARE), seed, needs=(0, 1)) == 1


def hold_out_to_choose(rows: pa.Table, seed: int, source_name: str, finest: Sequence[str] = ()) -> np.ndarray:
    """Rows to make a choice on. As their score is no result, wells may be cut where too few classes can spare one.

    `finest` are columns to group by if that is not enough.
    """
    for groups in ("group", "finer_group", *finest):
        if groups in rows.column_names and tells_classes_apart(rows.filter(held := hold_out(rows, seed, groups))):
            return held
    raise UserError(
        f"{source_name} has no val split of several classes, and too few train groups in each class to hold some out. "
        "Add val rows of each class."
    )


def tells_classes_apart(rows: pa.Table) -> bool:
    """On rows of one class, whatever always names that class scores 100%."""
    return len(each_label(rows["label"].unique())[1].unique()) > 1


def _first_hold_out(rows: pa.Table, seed: int) -> np.ndarray:
    """The rows that a run of the first release held out, and still must when it resumes or is scored."""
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
