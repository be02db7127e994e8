"""Scores on subsets of the channels: by a finetuned model's own classifier, or by k-NN on frozen features."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from icvit.console import progress, say
from icvit.data.images import Inputs
from icvit.errors import require
from icvit.evaluation.accuracy import predictions_of, rows_to_score, truth_of
from icvit.evaluation.config import EvalConfig, KnnConfig, Split
from icvit.evaluation.frozen import describe
from icvit.evaluation.knn import knn_predict
from icvit.evaluation.knn_levels import knn_columns
from icvit.evaluation.knn_subsets import Subset, knn_on_subsets
from icvit.evaluation.partitions import Problem, build_problem
from icvit.evaluation.pixels import count_pixels, describe_counts
from icvit.evaluation.standardizing import for_cosines
from icvit.inference.encoders.base import Outputs
from icvit.inference.features import EncoderFeatures, features_of
from icvit.inference.frozen_model import FrozenModel
from icvit.models.channel_vit import ChannelViT
from icvit.targets.base import Target
from icvit.targets.classes import target_of
from icvit.targets.rasters import Raster


def subsets(features: EncoderFeatures, split: Split, config: EvalConfig) -> dict[str, Any]:
    encoder = features.encoder
    chosen, possible = (
        choose_subsets(len(encoder.channels), config.subsets.limit, config.seed),
        2 ** len(encoder.channels) - 1,
    )
    if sampled := len(chosen) < possible:
        say(f"Scoring a sample of {len(chosen):,} of the {possible:,} channel subsets. subsets.limit sets its size.")
    if isinstance(encoder, FrozenModel) and encoder.target.per_pixel:
        return _maps(encoder, chosen, split, config) | {"classifier": "own", "sampled": sampled}
    if isinstance(encoder, FrozenModel) and encoder.classes:
        classifier = "own"
        rows = rows_to_score(encoder, split, config)
        truth = truth_of(encoder, rows)
        target: Target = encoder.target
        with progress(f"Classifying {encoder.source.name}", len(rows)) as advance:
            outputs = encoder.run(rows, advance, lambda inputs: _classify(encoder, inputs, chosen))
        predictions = outputs["predictions"].transpose(0, 1).to(torch.float32 if truth.ndim == 2 else truth.dtype)
        full = target.details(predictions[-1], truth, encoder.classes, rows["group"], config.seed)
    else:
        classifier, problem = "knn", build_problem(encoder.source, split, config, chooses=False)
        predictions, truth = _frozen(features, problem, chosen, config.knn), problem.labels[problem.scored]
        full = describe(problem, predictions[-1], config.seed)
        target = target_of(truth)
    measure = target.measure
    scores = {
        subset: target.score(predicted, truth)[measure] for subset, predicted in zip(chosen, predictions, strict=True)
    }
    about = {"classifier": classifier, "measure": measure, "sampled": sampled}
    return full | about | summarize(scores, encoder.channels)


def choose_subsets(channels: int, limit: int, seed: int) -> list[Subset]:
    """By rising size, so the full set is last. Above the limit every size gets an equal share of it, and at least one.

    The subsets that lack one channel are always there.
    """
    counts = {size: math.comb(channels, size) for size in range(1, channels + 1)}
    quotas = {size: count for size, count in counts.items() if size >= channels - 1}
    others = sorted(counts.keys() - quotas.keys(), key=counts.__getitem__)
    for done, size in enumerate(others):  # what a size with few subsets leaves over goes to the others
        quotas[size] = min(counts[size], max(1, (limit - sum(quotas.values())) // (len(others) - done)))
    rng = np.random.default_rng(seed)
    return [subset for size in counts for subset in _draw(channels, size, quotas[size], rng)]


def summarize(scores: dict[Subset, float], names: Sequence[str]) -> dict[str, Any]:
    by_size = []
    for size, members in itertools.groupby(scores, len):
        values = [scores[subset] for subset in members]
        deviation = statistics.stdev(values) if len(values) > 1 else 0.0
        by_size.append({"size": size, "mean": statistics.fmean(values), "std": deviation, "count": len(values)})
    full = tuple(range(len(names)))
    without = {name: full[:place] + full[place + 1 :] for place, name in enumerate(names)}
    return {
        "by_size": by_size,
        "drop_loss": {name: scores[full] - scores[subset] for name, subset in without.items() if subset},
        "subsets": [{"channels": [names[n] for n in subset], "score": value} for subset, value in scores.items()],
    }


def _draw(channels: int, size: int, count: int, rng: np.random.Generator) -> list[Subset]:
    if count == math.comb(channels, size):
        return list(itertools.combinations(range(channels), size))
    drawn: set[Subset] = set()
    while len(drawn) < count:
        drawn.add(tuple(sorted(rng.choice(channels, size, replace=False).tolist())))
    return sorted(drawn)


def _maps(encoder: FrozenModel, chosen: Sequence[Subset], split: Split, config: EvalConfig) -> dict[str, Any]:
    """Each subset takes a pass of its own."""
    rows, scores = rows_to_score(encoder, split, config), {}
    with progress(f"Mapping {encoder.source.name}", len(chosen)) as advance:
        for subset in chosen:
            counts = count_pixels(encoder.narrowed(subset), rows, encoder.classes, quiet=True)
            scores[subset] = Raster().score_counts(counts)[Raster.measure]
            advance()
    return describe_counts(counts, encoder.classes, rows, config.seed) | summarize(scores, encoder.channels)


def _classify(encoder: FrozenModel, inputs: Inputs, chosen: Sequence[Subset]) -> Outputs:
    assert isinstance(encoder.model, ChannelViT)
    logits = encoder.model.logits_on_subsets(
        inputs.planes, encoder.ids(), encoder.trained_source, chosen, inputs.levels
    )
    return {"predictions": predictions_of(encoder, logits)}


def _frozen(features: EncoderFeatures, problem: Problem, chosen: Sequence[Subset], config: KnnConfig) -> Tensor:
    """k-NN predictions (subsets, scored rows, ...)."""
    encoder, labels = features.encoder, problem.labels
    fused = isinstance(encoder, FrozenModel) and encoder.joins_channels
    require(fused or not encoder.joins_channels, "subsets needs an encoder that embeds each channel alone.")
    apart = _apart(features, problem.splits)
    if features.mixed_scales:  # by the first partition's train rows; no label enters
        apart = for_cosines(apart, problem.partitions[0].train)
    parts = [
        (train, scored, knn_columns(features, apart, problem, train, config)) for train, scored, _ in problem.partitions
    ]
    if not fused and features.asked.channels == "concat":
        each = [
            knn_on_subsets(
                apart[train, :, kept].to(encoder.device), labels[train], apart[scored, :, kept], chosen, config
            )
            for train, scored, kept in parts
        ]
        return torch.cat(each, dim=1)

    def predict(subset: Subset) -> Tensor:
        """From a mean over the channels or, with early fusion, a pass of its own."""
        if isinstance(encoder, FrozenModel) and fused:
            joined = features_of(encoder.narrowed(subset), cached=False).joined(problem.splits, features.asked)
        else:
            joined = apart[:, subset].mean(dim=1)
        return torch.cat([knn_predict(joined[a, kept], labels[a], joined[b, kept], config) for a, b, kept in parts])

    return torch.stack([predict(subset) for subset in chosen])


def _apart(features: EncoderFeatures, splits: Sequence[str]) -> Tensor:
    """(n, C, F)."""
    parts = features.parts(features.asked)
    return features.read(splits, lambda every: rearrange(every[:, parts], "n p c d -> n c (p d)"))
