"""Which labelled rows a classifier learns from, is chosen on, and is scored on."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from icvit.data.labels import checked_hold_out, class_numbers, classes_of, is_multi_label, labelled_rows
from icvit.data.order import Stream, generator
from icvit.data.shards import USER_COLUMN_PREFIX, Source
from icvit.errors import UserError, require, suggest
from icvit.evaluation.config import EvalConfig, Split

NO_ROWS = np.zeros(0, np.int64)


class Partition(NamedTuple):
    """Row numbers."""

    train: np.ndarray
    scored: np.ndarray
    validation: np.ndarray = NO_ROWS  # those also in `train` are held out while choosing, and trained on afterwards


@dataclass
class Problem:
    """A source's labelled rows, and one partition of them or one for each fold."""

    splits: list[str]  # `rows` holds these one after the other
    rows: pa.Table
    classes: list[str]
    labels: Tensor
    partitions: list[Partition]

    @property
    def scored(self) -> np.ndarray:
        return np.concatenate([partition.scored for partition in self.partitions])


def pose(source: Source, split: Split, config: EvalConfig, chooses: bool) -> Problem:
    """Only a classifier that `chooses` among its settings gets validation rows."""
    splits = ["train"]
    splits += ["val"] if source.count("val") and (chooses or split == "val" or config.folds) else []
    splits += ["test"] if split == "test" and not config.folds else []
    tables = [labelled_rows(source, name) for name in splits]
    rows = regrouped(pa.concat_tables(tables, promote_options="default"), config.group, source.name)
    multi_label = is_multi_label(tables[0])
    classes = classes_of(rows if config.folds else tables[0], multi_label)
    require_several(classes, source.name)
    labels = torch.from_numpy(class_numbers(rows, classes, source.name, multi_label))
    partitions = _folds(rows, config, source.name) if config.folds else [_given(rows, split, config, source.name)]
    if chooses:
        partitions = [with_validation(partition, rows, config.seed, source.name) for partition in partitions]
    return Problem(splits, rows, classes, labels, partitions)


def require_several(classes: list[str], source_name: str) -> None:
    """A lone folder such as images/ labels every row alike, which would score 100%."""
    require(len(classes) > 1, f"{source_name} has the one class {classes}. Give its images labels that differ.")


def regrouped(rows: pa.Table, column: str | None, source_name: str) -> pa.Table:
    """`rows` with one of the user's columns as their groups."""
    if column is None:
        return rows
    known = [name.removeprefix(USER_COLUMN_PREFIX) for name in rows.column_names if name.startswith(USER_COLUMN_PREFIX)]
    if column not in known:
        advice = suggest(column, known) if known else "Add it to the manifest, and pack again."
        raise UserError(f"group={column}: {source_name} has no such column. {advice}")
    groups = rows[USER_COLUMN_PREFIX + column]
    require(all(groups.unique().to_pylist()), f"group={column} is empty for some rows of {source_name}. Fill it in.")
    return rows.set_column(rows.column_names.index("group"), "group", groups)


def with_validation(partition: Partition, rows: pa.Table, seed: int, source_name: str) -> Partition:
    if len(partition.validation):
        return partition
    held = checked_hold_out(rows.take(partition.train), seed, source_name)
    return partition._replace(validation=partition.train[held])


def few_shot(partition: Partition, rows: pa.Table, fraction: float, seed: int) -> Partition:
    """With this share of each class's train rows, and at least one. A smaller share is a part of a larger one."""
    shuffled = generator(seed, Stream.HOLDOUT, 2).permutation(np.setdiff1d(partition.train, partition.validation))
    labels = np.unique(rows["label"].take(shuffled).to_numpy(), return_inverse=True)[1]
    by_class = np.split(shuffled[np.argsort(labels, kind="stable")], np.bincount(labels).cumsum()[:-1])
    kept = [members[: max(1, round(fraction * len(members)))] for members in by_class]
    return partition._replace(train=np.sort(np.concatenate(kept)))


def _given(rows: pa.Table, split: Split, config: EvalConfig, source_name: str) -> Partition:
    """By the splits that the source was packed with."""
    train, validation, test = (np.flatnonzero(rows["split"].to_numpy() == name) for name in ("train", "val", "test"))
    if split == "val" and not len(validation):
        held = checked_hold_out(rows, config.seed, source_name)
        train, validation = train[~held], train[held]
    scored = test if split == "test" else validation
    if config.group and (
        shared := set(rows["group"].take(train).to_numpy()) & set(rows["group"].take(scored).to_numpy())
    ):
        raise UserError(
            f"group={config.group}: '{min(shared)}' of {source_name} is in both train and {split}. "
            "Add folds=5 to split by that column instead."
        )
    return Partition(train, scored, validation)


def _folds(rows: pa.Table, config: EvalConfig, source_name: str) -> list[Partition]:
    from sklearn.model_selection import StratifiedGroupKFold  # slow to import, and only needed here

    names, groups = np.unique(rows["group"].to_numpy(), return_inverse=True)
    require(
        len(names) >= (config.folds or 0),
        f"folds={config.folds} needs as many groups, and {source_name} has {len(names)}. Use fewer folds.",
    )
    labels = np.unique(rows["label"].to_numpy(), return_inverse=True)[1]
    require(
        np.bincount(labels).max() >= (config.folds or 0),
        f"folds={config.folds} needs as many rows of one label, and {source_name} has fewer. Use fewer folds.",
    )
    # Stratified, or a class with few groups could lie wholly in one fold, where no classifier has seen it.
    folds = StratifiedGroupKFold(config.folds or 0, shuffle=True, random_state=config.seed % 2**32)
    return [Partition(train, scored) for train, scored in folds.split(groups, labels, groups) if len(scored)]
