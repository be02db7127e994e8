"""Labelled rows: their classes, and the validation rows that choices are made on."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icvit.data.dealing import deal
from icvit.data.groups import grouped_rows
from icvit.data.order import Stream, generator
from icvit.data.shards import PIXEL_CLASSES, Source, each_label
from icvit.errors import UserError, require

HELD_OUT_SHARE = 0.2


def has_labels(source: Source) -> bool:
    labels = source.table("train")["label"]
    return labels.null_count < len(labels)


def labelled_rows(source: Source, split: str, among: pa.Table | None = None, column: str | None = "label") -> pa.Table:
    """`among` has all of the source's rows, where the caller has read them already.

    `column` holds the truth. Unless that is `label`, the rows come without labels, so that nothing goes by class.
    """
    rows = source.table(split) if among is None else among.filter(pc.equal(among["split"], split))
    require(
        column is None or column in rows.column_names,
        f"{source.name} lacks what the model predicts. Check its columns, and `icvit shards --target`.",
    )
    if column == "labelled_pixels" and len(rows):  # most tiles of a scene may have none
        rows = rows.filter(pc.greater(rows[column], 0))
        require(len(rows), f"No pixel in the {split} split of {source.name} is labelled. Check --ignore.")
    require(
        len(rows),
        f"{source.name} has no rows in the {split} split. Give its manifest a `split` column, "
        "or pack it with `icvit shards --split`.",
    )
    unlabelled = rows.filter(rows[column].is_null())["id"] if column else []
    if len(unlabelled):
        raise UserError(
            f"{source.name}: {len(unlabelled)} of its {len(rows)} {split} rows have no {column}, such as "
            f"'{unlabelled[0]}'. Label them or leave them out."
        )
    return rows if column == "label" else without_labels(rows)


def without_labels(rows: pa.Table) -> pa.Table:
    return rows.set_column(rows.column_names.index("label"), "label", pa.nulls(len(rows), pa.string()))


def train_and_validation(
    source: Source, seed: int, first_release: bool = False, column: str | None = "label"
) -> tuple[pa.Table, pa.Table]:
    """The train and val splits or, where there is no val, train cut in two. Never the test split."""
    if source.count("val"):
        return labelled_rows(source, "train", column=column), labelled_rows(source, "val", column=column)
    train = labelled_rows(source, "train", None if first_release else grouped_rows(source), column)
    finest = [] if column == "label" else ["id"]  # the tiles of a single scene are one group
    held = _first_hold_out(train, seed) if first_release else hold_out_to_choose(train, seed, source.name, finest)
    return train.filter(~held), train.filter(held)


def hold_out(rows: pa.Table, seed: int, groups: str = "group") -> np.ndarray:
    """(n,) true for about a fifth of each class's groups. Every class keeps some rows."""
    classes, shares = _classes(rows), (1 - HELD_OUT_SHARE, HELD_OUT_SHARE)
    if _goes_by_pixels(rows):  # to hold out each of the many classes of a few tiles would take far more than a fifth
        held = deal(rows[groups], classes, shares, seed, needs=(0,)) == 1
        if _are_several(classes.filter(held)):
            return held
    return deal(rows[groups], classes, shares, seed, needs=(0, 1)) == 1


def _goes_by_pixels(rows: pa.Table) -> bool:
    return PIXEL_CLASSES.name in rows.column_names and rows["label"].null_count == len(rows)


def _classes(rows: pa.Table) -> pa.ChunkedArray:
    return rows[PIXEL_CLASSES.name if _goes_by_pixels(rows) else "label"]


def hold_out_to_choose(rows: pa.Table, seed: int, source_name: str, finest: Sequence[str] = ()) -> np.ndarray:
    """Rows to make a choice on. As their score is no result, wells may be cut where too few classes can spare one.

    `finest` are columns to group by if that is not enough.
    """
    for groups in ("group", "finer_group", *finest):
        if groups in rows.column_names and _are_several(_classes(rows).filter(held := hold_out(rows, seed, groups))):
            return held
    require(
        rows["label"].null_count < len(rows),
        f"{source_name} has no val split, and too few train rows to spare some. Add val rows, cut its images into "
        "more tiles with `icvit shards --tile`, or finetune with keep=last.",
    )
    raise UserError(
        f"{source_name} has no val split of several classes, and too few train groups in each class to hold some out. "
        "Add val rows of each class."
    )


def tells_classes_apart(rows: pa.Table) -> bool:
    """On rows of one class, whatever always names that class scores 100%. Rows without labels only need to exist."""
    return _are_several(rows["label"])


def _are_several(labels: pa.ChunkedArray) -> bool:
    return 0 < len(labels) == labels.null_count or len(each_label(labels.unique())[1].unique()) > 1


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
