"""The protocols that score a frozen encoder on one labelled source."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from icvit.evaluation.config import EvalConfig, Split
from icvit.evaluation.knn import knn_predict_each
from icvit.evaluation.knn_levels import knn_columns
from icvit.evaluation.linear import Probes
from icvit.evaluation.partitions import Partition, Problem, build_problem, few_shot
from icvit.inference.features import Features
from icvit.targets.classes import score, target_of


def knn(features: Features, split: Split, config: EvalConfig) -> dict[str, Any]:
    problem = build_problem(features.encoder.source, split, config, chooses=False)
    joined, ks = features.joined(problem.splits, config.features), sorted({config.knn.k, *config.knn.also})

    used_levels = []

    def predict(partitions: Sequence[Partition]) -> dict[int, Tensor]:
        parts = []
        for train, scored, _ in partitions:
            columns = knn_columns(features, joined, problem, train, config.knn)
            used_levels.append(features.has_levels(config.features) and columns == slice(None))
            known, queries = joined[train, columns].to(features.encoder.device), joined[scored, columns]
            parts.append(knn_predict_each(known, problem.labels[train], queries, ks, config.knn.temperature))
        return dict(zip(ks, torch.cat(parts, dim=1), strict=True))

    by_k, truth = predict(problem.partitions), problem.labels[problem.scored]
    return (
        describe(problem, by_k[config.knn.k], config.seed)
        | {"k": config.knn.k, "by_k": [{"k": k, **score(predictions, truth)} for k, predictions in by_k.items()]}
        | {"levels": used_levels.copy() if config.folds else used_levels[0]}
        | _few_shot(problem, lambda partitions: predict(partitions)[config.knn.k], config)
    )


def linear(features: Features, split: Split, config: EvalConfig) -> dict[str, Any]:
    problem = build_problem(features.encoder.source, split, config, chooses=True)
    choices = features.grid() if config.linear.features == "grid" else [config.features]
    joined = features.joined(problem.splits, choices[-1])  # the widest holds the others
    columns = [features.columns(choice, choices[-1], joined.shape[1]) for choice in choices]
    device, spreads = features.encoder.device, features.spreads(choices[-1], joined.shape[1])
    probes = Probes(joined, problem.labels, len(problem.classes), config.linear, config.seed, device, spreads)

    def predict(partitions: Sequence[Partition]) -> tuple[Tensor, list[dict[str, Any]]]:
        predictions, heads = zip(*(probes.predict(partition, columns) for partition in partitions), strict=True)
        chosen = [{"rate": head.rate, **vars(choices[columns.index(head.columns)])} for head in heads]
        return torch.cat(predictions), chosen

    predictions, chosen = predict(problem.partitions)
    return (
        describe(problem, predictions, config.seed)
        | {"probe": chosen if config.folds else chosen[0]}
        | _few_shot(problem, lambda partitions: predict(partitions)[0], config)
    )


def describe(problem: Problem, predictions: Tensor, seed: int) -> dict[str, Any]:
    groups = problem.rows["group"].take(problem.scored)
    return target_of(problem.labels).details(predictions, problem.labels[problem.scored], problem.classes, groups, seed)


def _few_shot(problem: Problem, predict: Callable[[list[Partition]], Tensor], config: EvalConfig) -> dict[str, Any]:
    results = []
    for fraction in config.fractions:
        partitions = [few_shot(partition, problem.rows, fraction, config.seed) for partition in problem.partitions]
        scores = score(predict(partitions), problem.labels[problem.scored])
        results.append({"fraction": fraction, "train_samples": len(partitions[0].train), **scores})
    return {"few_shot": results} if results else {}
