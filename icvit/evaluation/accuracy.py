"""Scores of a finetuned model's own predictions."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from icvit.console import progress
from icvit.data.groups import grouped_rows
from icvit.data.labels import labelled_rows, without_labels
from icvit.data.shards import concatenated
from icvit.errors import UserError, require
from icvit.evaluation.comparison import JACKKNIFE, accuracy_jackknife, summed_jackknife
from icvit.evaluation.config import EvalConfig, Split
from icvit.evaluation.partitions import given_partition, require_varied
from icvit.evaluation.pixels import count_pixels, describe_counts
from icvit.evaluation.soundness import check_score
from icvit.inference.encoders.base import Encoder
from icvit.inference.frozen_model import FrozenModel
from icvit.targets.base import Target
from icvit.targets.classes import SingleLabel
from icvit.targets.numbers import Number, error_terms, number_scores
from icvit.targets.rasters import Raster


def accuracy(encoder: Encoder, split: Split, config: EvalConfig) -> dict[str, Any]:
    if not (isinstance(encoder, FrozenModel) and encoder.classes):
        raise UserError("These weights have no classifier. Run `icvit finetune` first, or use `eval knn` or `linear`.")
    rows = rows_to_score(encoder, split, config)
    if encoder.target.per_pixel:
        return describe_counts(count_pixels(encoder, rows, encoder.classes), encoder.classes, rows, config.seed)
    return describe_predictions(encoder.target, *_classify(encoder, rows, False), encoder.classes, rows, config.seed)


def describe_predictions(
    target: Target, predictions: Tensor, truth: Tensor, names: Sequence[str], rows: pa.Table, seed: int
) -> dict[str, Any]:
    """With what it takes to compare encoders, for icvit's own targets."""
    details = target.details(predictions, truth, names, rows["group"], seed)
    if isinstance(target, SingleLabel):
        details[JACKKNIFE] = accuracy_jackknife(predictions, truth, rows)
    elif isinstance(target, Number):
        details[JACKKNIFE] = summed_jackknife(target.measure, error_terms(predictions, truth), number_scores, rows)
    return details


def score_rows(encoder: FrozenModel, rows: pa.Table, quiet: bool = False) -> dict[str, Any]:
    if isinstance(encoder.target, Raster):
        return encoder.target.score_counts(count_pixels(encoder, rows, encoder.classes, quiet))
    return encoder.target.score(*_classify(encoder, rows, quiet)) | {"samples": len(rows)}


def rows_to_score(encoder: FrozenModel, split: Split, config: EvalConfig) -> pa.Table:
    source, column = encoder.source, encoder.target.column
    rows = grouped_rows(source, config.group)
    held_out = split == "val" and not source.count("val")
    labelled = labelled_rows(source, "train" if held_out else split, rows, column)
    if column != "label":  # the other splits stay, so that a leak from them is found
        others = rows.filter(pc.not_equal(rows["split"], labelled["split"][0]))
        rows = concatenated([labelled, without_labels(others)])
    train, scored, _ = given_partition(rows, split, config.seed, source.name)
    check_score(rows, [(train, scored)], config, source.name)
    require_varied(encoder.target, rows.take(scored), source, encoder.classes)
    return rows.take(scored)


def truth_of(encoder: FrozenModel, rows: pa.Table) -> Tensor:
    return torch.from_numpy(encoder.target.read(rows, encoder.classes, encoder.source.name))


def predictions_of(encoder: FrozenModel, logits: Tensor) -> Tensor:
    name = encoder.source.name
    require(logits.isfinite().all(), f"The predictions for {name} are not all finite. Try precision=fp32.")
    return encoder.target.predict(logits)


def _classify(encoder: FrozenModel, rows: pa.Table, quiet: bool) -> tuple[Tensor, Tensor]:
    """Predictions and truth. Labels are checked first, as predictions take long."""
    truth = truth_of(encoder, rows)
    with progress(None if quiet else f"Predicting {encoder.source.name}", len(rows)) as advance:
        return predictions_of(encoder, encoder.run(rows, advance)["logits"]), truth
