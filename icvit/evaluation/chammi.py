"""CHAMMI's nine tasks and their summaries, as the official evaluator (broadinstitute/MorphEm) scores them."""

import statistics
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from icvit import hardware
from icvit.data.shards import USER_COLUMN_PREFIX
from icvit.errors import require
from icvit.evaluation.config import EvalConfig
from icvit.evaluation.linear import Probes
from icvit.evaluation.nearest import NearestRows
from icvit.evaluation.partitions import NO_ROWS, Partition, with_validation
from icvit.evaluation.soundness import require_several_scored
from icvit.packing.benchmarks.chammi import PARTS
from icvit.targets.classes import SingleLabel

Classify = Callable[[np.ndarray, np.ndarray], Tensor]  # rows to learn from and rows to predict -> their classes


@dataclass
class ChammiTasks:
    """One source's rows, and what is asked of them."""

    name: str
    rows: pa.Table
    classes: list[str]
    labels: Tensor
    train: np.ndarray
    scored: dict[str, np.ndarray]  # by task
    groups: np.ndarray | None  # of the last task's rows, where it leaves one out at a time

    @classmethod
    def of(cls, name: str, rows: pa.Table) -> Self:
        part, classes = PARTS[name], SingleLabel().names(rows)
        missing = [column for column in part.task_columns if USER_COLUMN_PREFIX + column not in rows.column_names]
        require(not missing, f"{name} has no column {', '.join(missing)}. Pack it with `icvit shards --format chammi`.")
        columns = {column: rows[USER_COLUMN_PREFIX + column].to_numpy() for column in part.task_columns}
        train = np.flatnonzero(rows["split"].to_numpy() == "train")
        scored = {task: np.flatnonzero(columns[task] == "True") for task in part.tasks}
        for task, members in {"Train": train, **scored}.items():
            require(len(members), f"{name} has no rows for {task}. Use CHAMMI's whole enriched_meta.csv.")
        for task, members in scored.items():
            require_several_scored(rows.select(["label"]).take(members), f"{name}/{task}")
        groups = columns[part.leave_out][scored[part.tasks[-1]]] if part.leave_out else None
        require(
            groups is None or all(groups),
            f"{name}: {part.leave_out} is empty in some rows of {part.tasks[-1]}. Use the file as it was downloaded.",
        )
        return cls(
            name, rows, classes, torch.from_numpy(SingleLabel().read(rows, classes, name)), train, scored, groups
        )

    def predict(self, classify: Classify) -> dict[str, Tensor]:
        """Each task's predictions. The ordinary tasks share one fit."""
        ordinary = dict(self.scored)
        last = None if self.groups is None else ordinary.popitem()
        together = classify(self.train, np.concatenate(list(ordinary.values())))
        predictions = dict(zip(ordinary, together.split([len(rows) for rows in ordinary.values()]), strict=True))
        if last and self.groups is not None:
            task, rows = last
            predictions[task] = torch.empty(len(rows), dtype=torch.int64)
            for left_out in (self.groups == group for group in np.unique(self.groups)):
                predictions[task][left_out] = classify(np.concatenate([self.train, rows[~left_out]]), rows[left_out])
        return predictions

    def score(self, features: Tensor, config: EvalConfig) -> dict[str, dict[str, Any]]:
        """By `source/task`."""
        predictions = self.predict(CLASSIFIERS[config.chammi.classifier](self, features, config))
        return {
            f"{self.name}/{task}": SingleLabel().details(
                predictions[task], self.labels[rows], self.classes, self.rows["group"].take(rows), config.seed
            )
            for task, rows in self.scored.items()
        }


def summarize(f1: Mapping[str, float]) -> dict[str, Any]:
    """From macro-F1 by `source/task`. Each source's first task, which holds nothing new, does not count."""
    means = {name: statistics.fmean(f1[f"{name}/{task}"] for task in part.tasks[1:]) for name, part in PARTS.items()}
    return {
        "sources": means,
        "cps": statistics.fmean(means.values()),
        "avg_wtc_hpa": (means["Allen"] + means["HPA"]) / 2,
    }


def _nearest(tasks: ChammiTasks, features: Tensor, config: EvalConfig) -> Classify:
    index = NearestRows(features, config.chammi.metric)
    return lambda train, scored: tasks.labels[index.search(train, scored)]


def _sgd(tasks: ChammiTasks, features: Tensor, config: EvalConfig) -> Classify:
    """The official settings, with a seed."""
    from sklearn.exceptions import ConvergenceWarning  # slow to import, and only needed here
    from sklearn.linear_model import SGDClassifier

    require(len(tasks.labels[tasks.train].unique()) > 1, f"The Train rows of {tasks.name} have only one class.")

    def classify(train: np.ndarray, scored: np.ndarray) -> Tensor:
        model = SGDClassifier(alpha=0.001, max_iter=100, random_state=config.seed % 2**32, n_jobs=hardware.cpu_count())
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # the protocol caps the passes
            model.fit(features[train].numpy(), tasks.labels[train].numpy())
        return torch.from_numpy(model.predict(features[scored].numpy()))

    return classify


def _linear(tasks: ChammiTasks, features: Tensor, config: EvalConfig) -> Classify:
    """Its rate is chosen once, on held-out Train rows."""
    probes = Probes(features, tasks.labels, len(tasks.classes), config.linear, config.seed, hardware.find_device())
    partition = with_validation(Partition(tasks.train, NO_ROWS), tasks.rows, config.seed, tasks.name)
    grid, best = probes.choose(partition, [slice(None)], "macro_f1")
    return lambda train, scored: probes.predict_with(grid.heads[best], train, scored)


CLASSIFIERS = {"knn": _nearest, "sgd": _sgd, "linear": _linear}
