"""The protocols that score a frozen encoder on one labelled source."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from icvit.errors import require
from icvit.evaluation.accuracy import describe_predictions
from icvit.evaluation.config import EvalConfig, Split
from icvit.evaluation.knn import knn_predict_each
from icvit.evaluation.knn_levels import knn_columns
from icvit.evaluation.linear import Head, Probes
from icvit.evaluation.partitions import Partition, Problem, build_problem, few_shot_scores
from icvit.evaluation.standardizing import for_cosines
from icvit.evaluation.target_probes import PROBES
from icvit.inference.features import FeatureSource
from icvit.targets.base import packed_target
from icvit.targets.classes import score, target_of


def knn(features: FeatureSource, split: Split, config: EvalConfig) -> dict[str, Any]:
    source = features.source
    require(
        not source.manifest.target or config.label or source.seems_labelled(),
        f"knn votes on classes, and {source.name} has {source.manifest.target} in their place. Use `eval linear`.",
    )
    problem = build_problem(source, split, config, chooses=False)
    joined, ks = features.joined(problem.splits, config.features), sorted({config.knn.k, *config.knn.also})

    used_columns = []

    def predict(partitions: Sequence[Partition]) -> dict[int, Tensor]:
        parts = []
        for train, scored, _ in partitions:
            columns = knn_columns(features, joined, problem, train, config.knn)
            used_columns.append(columns)
            scaled = for_cosines(joined, train) if features.mixed_scales else joined
            known, queries = scaled[train, columns].to(features.device), scaled[scored, columns]
            parts.append(knn_predict_each(known, problem.labels[train], queries, ks, config.knn.temperature))
        return dict(zip(ks, torch.cat(parts, dim=1), strict=True))

    by_k, truth = predict(problem.partitions), problem.labels[problem.scored]
    levels = [features.has_levels(config.features) and columns == slice(None) for columns in used_columns]
    return (
        describe(problem, by_k[config.knn.k], config.seed)
        | {"k": config.knn.k, "by_k": [{"k": k, **score(predictions, truth)} for k, predictions in by_k.items()]}
        | {"levels": levels if config.folds else levels[0], "feature_width": len(joined[0, used_columns[0]])}
        | _few_shot(problem, lambda partitions: predict(partitions)[config.knn.k], config)
    )


def linear(features: FeatureSource, split: Split, config: EvalConfig) -> dict[str, Any]:
    if (target := packed_target(features.source)) and not config.label:
        return PROBES[target](features, split, config)
    problem = build_problem(features.source, split, config, chooses=True)
    choices = features.grid() if config.linear.features == "grid" else [config.features]
    joined = features.joined(problem.splits, choices[-1])  # the widest holds the others
    columns = [features.columns(choice, choices[-1], joined.shape[1]) for choice in choices]
    device, spreads = features.device, features.spreads(choices[-1], joined.shape[1])
    probes = Probes(joined, problem.labels, len(problem.classes), config.linear, config.seed, device, spreads)

    def predict(partitions: Sequence[Partition]) -> tuple[Tensor, Sequence[Head]]:
        predictions, heads = zip(*(probes.predict(partition, columns) for partition in partitions), strict=True)
        return torch.cat(predictions), heads

    predictions, heads = predict(problem.partitions)
    chosen = [{"rate": head.rate, **vars(choices[columns.index(head.columns)])} for head in heads]
    return (
        describe(problem, predictions, config.seed)
        | {"probe": chosen if config.folds else chosen[0], "feature_width": len(joined[0, heads[0].columns])}
        | _few_shot(problem, lambda partitions: predict(partitions)[0], config)
    )


def describe(problem: Problem, predictions: Tensor, seed: int) -> dict[str, Any]:
    rows, truth = problem.rows.take(problem.scored), problem.labels[problem.scored]
    return describe_predictions(target_of(truth), predictions, truth, problem.classes, rows, seed)


def _few_shot(problem: Problem, predict: Callable[[list[Partition]], Tensor], config: EvalConfig) -> dict[str, Any]:
    return few_shot_scores(problem, lambda parts: score(predict(parts), problem.labels[problem.scored]), config)
