"""Which labelled rows a classifier learns from, is chosen on, and is scored on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from icvit.data.dealing import deal
from icvit.data.groups import filled_column, grouped_rows
from icvit.data.labels import hold_out, hold_out_to_choose, labelled_rows, tells_classes_apart
from icvit.data.order import Stream, generator
from icvit.data.shards import Source, concatenated
from icvit.errors import UserError, require
from icvit.evaluation.config import EvalConfig, Split
from icvit.evaluation.soundness import check_score
from icvit.targets.base import Target
from icvit.targets.classes import class_target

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
    labels: Tensor  # of classes; other targets read their own truth
    partitions: list[Partition]

    @property
    def scored(self) -> np.ndarray:
        return np.concatenate([partition.scored for partition in self.partitions])


def build_problem(
    source: Source, split: Split, config: EvalConfig, chooses: bool, target: Target | None = None
) -> Problem:
    """Only a classifier that `chooses` among its settings gets validation rows. With no `target`, it is classes."""
    everything = grouped_rows(source, config.group)
    if not config.label:
        return _build(source, everything, split, config, chooses, target)
    (name,) = config.label
    labels = filled_column(everything, name, f"label={name}", source.name)
    try:
        return _build(source, everything.drop_columns("label").append_column("label", labels), split, config, chooses)
    except UserError as error:
        remedy = "" if config.folds else " If the splits follow this column, add folds=5."
        raise UserError(f"label={name}: {error}{remedy}") from error


def _build(
    source: Source, everything: pa.Table, split: Split, config: EvalConfig, chooses: bool, target: Target | None = None
) -> Problem:
    splits = ["train"]
    splits += ["val"] if source.count("val") and (chooses or split == "val" or config.folds) else []
    splits += ["test"] if split == "test" and not config.folds else []
    column = target.column if target else "label"
    rows = concatenated(tables := [labelled_rows(source, name, everything, column) for name in splits])
    if target:
        classes, labels = target.names(rows, source), torch.empty(0)
    else:
        classifier = class_target(tables[0])
        classes = classifier.names(rows if config.folds else tables[0])
        require_several(classes, source.name)
        labels = torch.from_numpy(classifier.read(rows, classes, source.name))
    if config.folds:
        partitions = _folds(rows, config, source.name)
    else:
        partitions = [given_partition(rows, split, config.seed, source.name)]
    check_score(rows, [(part.train, part.scored) for part in partitions], config, source.name)
    if chooses:
        partitions = [with_validation(partition, rows, config.seed, source.name) for partition in partitions]
    problem = Problem(splits, rows, classes, labels, partitions)
    if target:
        require_varied(target, rows.take(problem.scored), source, classes)
    return problem


def require_varied(target: Target, scored: pa.Table, source: Source, names: Sequence[str]) -> None:
    require(
        target.varies(scored, source, names),
        f"The rows of {source.name} to be scored all have one {target.truth_noun}, so a model that always gives it "
        "would be perfect. Add rows that differ to that split.",
    )


def require_several(classes: list[str], source_name: str) -> None:
    """A lone folder such as images/ labels every row alike, which would score 100%."""
    require(len(classes) > 1, f"{source_name} has the one class {classes}. Give its images labels that differ.")


def with_validation(partition: Partition, rows: pa.Table, seed: int, source_name: str) -> Partition:
    if tells_classes_apart(rows.select(["label"]).take(partition.validation)):
        return partition
    # These rows go back to training and their score is never shown, so at last even a group may be cut.
    held = hold_out_to_choose(rows.take(partition.train), seed, source_name, finest=["id"])
    return partition._replace(validation=partition.train[held])


def few_shot(partition: Partition, rows: pa.Table, fraction: float, seed: int) -> Partition:
    """With this share of each class's train rows, and at least one. A smaller share is a part of a larger one."""
    shuffled = generator(seed, Stream.HOLDOUT, 2).permutation(np.setdiff1d(partition.train, partition.validation))
    labels = np.unique(rows["label"].take(shuffled).fill_null("").to_numpy(), return_inverse=True)[1]
    by_class = np.split(shuffled[np.argsort(labels, kind="stable")], np.bincount(labels).cumsum()[:-1])
    kept = [members[: max(1, round(fraction * len(members)))] for members in by_class]
    return partition._replace(train=np.sort(np.concatenate(kept)))


def few_shot_scores(
    problem: Problem, score: Callable[[list[Partition]], dict[str, float]], config: EvalConfig
) -> dict[str, Any]:
    results = []
    for fraction in config.fractions:
        partitions = [few_shot(partition, problem.rows, fraction, config.seed) for partition in problem.partitions]
        results.append({"fraction": fraction, "train_samples": len(partitions[0].train), **score(partitions)})
    return {"few_shot": results} if results else {}


def given_partition(rows: pa.Table, split: Split, seed: int, source_name: str) -> Partition:
    """By the splits that the source was packed with."""
    train, validation, test = (np.flatnonzero(rows["split"].to_numpy() == name) for name in ("train", "val", "test"))
    if split == "val" and not len(validation):
        held = hold_out(rows.take(train), seed)
        require(
            held.any(),
            f"{source_name} has no val split, and too few train groups in each class to hold some out. Add val rows.",
        )
        train, validation = train[~held], train[held]
    return Partition(train, test if split == "test" else validation, validation)


def _folds(rows: pa.Table, config: EvalConfig, source_name: str) -> list[Partition]:
    count, groups = config.folds or 0, len(rows["group"].unique())
    require(groups >= count, f"folds={count} needs as many groups, and {source_name} has {groups}. Use fewer folds.")
    folds = deal(rows["group"], rows["label"], [1] * count, config.seed)
    return [Partition(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in np.unique(folds)]
