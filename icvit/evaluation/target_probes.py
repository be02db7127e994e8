"""`eval linear` on shards that have a target: a frozen encoder, read out for numbers or for every pixel's class."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from icvit.console import progress
from icvit.data.images import Inputs, copy_valid, pad_with
from icvit.data.shards import UNLABELLED
from icvit.data.sizes import has_one_size
from icvit.errors import UserError
from icvit.evaluation.accuracy import describe_predictions
from icvit.evaluation.config import EvalConfig, Split
from icvit.evaluation.partitions import Partition, Problem, build_problem, few_shot_scores
from icvit.evaluation.pixels import count_pixels, describe_counts
from icvit.evaluation.ridge import Readout, fit_ridge
from icvit.inference.encoders.base import Encoder
from icvit.inference.features import EncoderFeatures, FeatureSource
from icvit.inference.maps import packed_scenes
from icvit.inference.tiling import starts
from icvit.targets.numbers import Number
from icvit.targets.rasters import Raster
from icvit.targets.train_windows import label_rasters

MOST_WINDOWS = 2048  # that a probe learns from, or is chosen on
MOST_PLACES, WIDE, MOST_WIDE_PLACES = 2**15, 2048, 2**12  # with more features, the places decide the cost


def number_probe(features: FeatureSource, split: Split, config: EvalConfig) -> dict[str, Any]:
    target = Number()
    problem = build_problem(features.source, split, config, chooses=True, target=target)
    encoder = features.encoder if isinstance(features, EncoderFeatures) else None
    if encoder and encoder.size and not (encoder.span or config.input.fit or has_one_size(features.source)):
        encoder.span = target.span(features.source)  # as in finetuning
    joined = features.joined(problem.splits, config.features)
    truth = torch.from_numpy(target.read(problem.rows, problem.classes, features.source.name))

    def predict(partitions: Sequence[Partition]) -> tuple[Tensor, list[Readout]]:
        fitted = [fit_ridge(joined, truth, part.train, part.validation) for part in partitions]
        return torch.cat([fit(joined[part.scored]) for fit, part in zip(fitted, partitions, strict=True)]), fitted

    (predictions, readouts), scored = predict(problem.partitions), problem.scored
    return (
        describe_predictions(
            target, predictions, truth[scored], problem.classes, problem.rows.take(scored), config.seed
        )
        | _about(readouts, config)
        | few_shot_scores(problem, lambda parts: target.score(predict(parts)[0], truth[scored]), config)
    )


def pixel_probe(features: FeatureSource, split: Split, config: EvalConfig) -> dict[str, Any]:
    """Each place of the encoder's grid predicts its pixels' shares of the classes. Those are resized to the pixels."""
    if not isinstance(features, EncoderFeatures):
        raise UserError(f"{features.source.name} has label rasters, and a table has no features for their pixels.")
    encoder, target = features.encoder.in_windows(), Raster()
    problem = build_problem(encoder.source, split, config, chooses=True, target=target)

    def count(partitions: Sequence[Partition]) -> tuple[sparse.csr_array, list[Readout]]:
        fitted = [_fit(encoder, problem, part, config.seed) for part in partitions]
        counts = [
            count_pixels(encoder, problem.rows.take(part.scored), problem.classes, logits=_head(encoder, fit))
            for fit, part in zip(fitted, partitions, strict=True)
        ]
        return sparse.vstack(counts, format="csr"), fitted

    counts, readouts = count(problem.partitions)
    return (
        describe_counts(counts, problem.classes, problem.rows.take(problem.scored), config.seed)
        | _about(readouts, config)
        | few_shot_scores(problem, lambda parts: target.score_counts(count(parts)[0]), config)
    )


PROBES = {Number.name: number_probe, Raster.name: pixel_probe}


def _about(readouts: Sequence[Readout], config: EvalConfig) -> dict[str, Any]:
    chosen = [{"penalty": readout.penalty} for readout in readouts]
    return {"probe": chosen if config.folds else chosen[0], "feature_width": len(readouts[0].weight)}


def _fit(encoder: Encoder, problem: Problem, partition: Partition, seed: int) -> Readout:
    parts = np.setdiff1d(partition.train, partition.validation), partition.validation
    train, validation = (_places(encoder, problem.rows.take(rows), problem.classes, seed) for rows in parts)
    features, shares = map(torch.cat, zip(train, validation, strict=True))
    every, held_out = np.arange(len(features)), np.isin(partition.validation, partition.train).any()
    return fit_ridge(features, shares, every if held_out else every[: len(train[0])], every[len(train[0]) :])


def _head(encoder: Encoder, readout: Readout) -> Callable[[Inputs], Tensor]:
    weight, bias = (part.to(encoder.device, torch.float32) for part in readout[:2])

    def logits(inputs: Inputs) -> Tensor:
        grid = encoder.grid_features(inputs).float()
        with torch.autocast(grid.device.type, enabled=False):
            return F.interpolate((grid @ weight + bias).permute(0, 3, 1, 2), encoder.size, mode="bilinear")

    return logits


def _places(encoder: Encoder, rows: pa.Table, names: Sequence[str], seed: int) -> tuple[Tensor, Tensor]:
    """The features (n, F) and class shares (n, K) of labelled places from all over the rows."""
    rng, size = np.random.default_rng(seed), encoder.size
    rows = rows.take(np.sort(rng.permutation(len(rows))[:MOST_WINDOWS]))
    features, shares, planes = [], [], len(encoder.channels)
    images = zip(packed_scenes(encoder, rows), label_rasters(encoder.source, rows, names), strict=True)
    with progress(f"Embedding {encoder.source.name}", len(rows)) as advance:
        for scene, labels in images:
            cuts = [
                np.s_[..., y : y + size, x : x + size]
                for y in starts(scene.height, size, 0)
                for x in starts(scene.width, size, 0)
            ]
            cuts = [cut for cut in cuts if labels[cut].max() != UNLABELLED]
            cuts = [cuts[place] for place in rng.permutation(len(cuts))[: MOST_WINDOWS // len(rows)]]
            image = copy_valid(scene.read(slice(None)), scene.nodata)
            for start in range(0, len(cuts), step := encoder.batch_size(planes)):
                some = cuts[start : start + step]
                inputs = encoder.inputs(
                    encoder.preprocessing.scale([pad_with(image[cut], size, np.nan) for cut in some])
                )
                grid = encoder.compute(lambda: {"grid": encoder.grid_features(inputs)}, 0)["grid"]  # noqa: B023
                counts = _counts(
                    np.stack([pad_with(labels[cut], size, UNLABELLED) for cut in some]), grid.shape[1], len(names)
                )
                most = (MOST_WIDE_PLACES if grid.shape[-1] > WIDE else MOST_PLACES) * len(some) / len(cuts) / len(rows)
                kept = rng.permutation(np.flatnonzero(counts.any(axis=1)))[: int(np.ceil(most))]
                features.append(grid.flatten(0, 2)[kept].float().cpu())
                shares.append(torch.from_numpy(counts[kept] / counts[kept].sum(axis=1, keepdims=True)))
            advance()
    return torch.cat(features), torch.cat(shares)


def _counts(labels: np.ndarray, side: int, classes: int) -> np.ndarray:
    """(B, S, S) -> (B side², classes): the pixels of each class at each place of a grid."""
    along = np.arange(labels.shape[1]) * side // labels.shape[1]
    places = (np.arange(len(labels))[:, None, None] * side + along[:, None]) * side + along
    pairs = (places * classes + labels)[labels != UNLABELLED]
    return np.bincount(pairs, minlength=len(labels) * side**2 * classes).reshape(-1, classes)
