"""Checks that the groups and classes can support a score."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icvit.data import groups
from icvit.data.labels import tells_classes_apart
from icvit.data.shards import each_label
from icvit.errors import UserError, listed, require
from icvit.evaluation.config import EvalConfig


def check_score(
    rows: pa.Table, partitions: Sequence[tuple[np.ndarray, np.ndarray]], config: EvalConfig, source_name: str
) -> None:
    """`rows` are from `grouped_rows`. Each partition has the numbers of those to learn from and of those to score."""
    labels = rows.select(["label"])
    require_several_scored(labels.take(np.concatenate([scored for _, scored in partitions])), source_name)
    if config.folds:  # whole groups were dealt; with the set's own splits, an unknown class has been refused by row
        _check_classes_are_learned(labels, partitions, config, source_name)
    else:
        _check_apart(rows, *partitions[0], config, source_name)


def require_several_scored(rows: pa.Table, source_name: str) -> None:
    require(
        tells_classes_apart(rows),
        f"The rows of {source_name} to be scored all have the class '{rows['label'][0]}', so a model that always names "
        "it would score 100%. Add rows of other classes to that split, or draw the splits with `icvit shards --split`.",
    )


def _check_classes_are_learned(
    rows: pa.Table, partitions: Sequence[tuple[np.ndarray, np.ndarray]], config: EvalConfig, source_name: str
) -> None:
    def classes(numbers: np.ndarray) -> set[str]:
        return set(each_label(rows["label"].take(numbers).unique())[1].to_pylist())

    unseen = sorted({name for train, scored in partitions for name in classes(scored) - classes(train)})
    require(
        not unseen,
        f"folds={config.folds}: {source_name} has the class {listed(unseen)} in one {config.group or 'group'} "
        "only, so its fold has nothing to learn it from. Add another of that class, leave the class out, or choose a "
        "finer group=.",
    )


def _check_apart(rows: pa.Table, train: np.ndarray, scored: np.ndarray, config: EvalConfig, source_name: str) -> None:
    if not pc.any(pc.is_in(rows["group"].take(scored), rows["group"].take(train).unique())).as_py():
        return
    both, sides = rows.take(np.concatenate([train, scored])), np.repeat([0, 1], [len(train), len(scored)])

    def across(link: groups.Tie) -> list[list[dict[str, Any]]]:
        return [both.take(pair).to_pylist() for pair in groups.crossings(link, sides)[:1]]

    for link in (groups.same_pixels(both), *groups.same_file(both)):
        for row, other in across(link):
            raise UserError(
                f"{source_name}: {other['id']} in {other['split']} and {row['id']} in {row['split']} "
                f"{link.reason}, which would inflate the score. Pack it again with both in one split."
            )
    for row, _ in across(groups.tie(both["stated_group"], "")):
        raise UserError(
            f"group={config.group or 'group'}: '{row['stated_group']}' of {source_name} is in both train and "
            f"{row['split']}. Pack it with that --group, or give knn or linear folds=5 to split by it instead."
        )
    for row, other in across(groups.tie(both["well"], "")):
        raise UserError(
            f"{source_name}: {other['id']} in train and {row['id']} in {row['split']} share the well '{row['well']}', "
            "so knowing the well would pass for knowing the class. Pack it with each well in one split, as --split "
            "does, or give group=path to score within wells."
        )
