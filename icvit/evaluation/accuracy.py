"""Scores of a finetuned model's own predictions."""

from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from icvit.console import progress
from icvit.data.groups import grouped_rows
from icvit.data.labels import labelled_rows
from icvit.errors import UserError, require
from icvit.evaluation.comparison import JACKKNIFE, accuracy_jackknife
from icvit.evaluation.config import EvalConfig, Split
from icvit.evaluation.partitions import given_partition
from icvit.evaluation.soundness import check_score
from icvit.inference.encoders.base import Encoder
from icvit.inference.frozen_model import FrozenModel
from icvit.targets.classes import SingleLabel


def accuracy(encoder: Encoder, split: Split, config: EvalConfig) -> dict[str, Any]:
    if not (isinstance(encoder, FrozenModel) and encoder.classes):
        raise UserError("These weights have no classifier. Run `icvit finetune` first, or use `eval knn` or `linear`.")
    rows = rows_to_score(encoder, split, config)
    predictions, truth = _classify(encoder, rows, quiet=False)
    details = encoder.target.details(predictions, truth, encoder.classes, rows["group"], config.seed)
    paired = isinstance(encoder.target, SingleLabel)
    return details | ({JACKKNIFE: accuracy_jackknife(predictions, truth, rows)} if paired else {})


def score_rows(encoder: FrozenModel, rows: pa.Table, quiet: bool = False) -> dict[str, Any]:
    return encoder.target.score(*_classify(encoder, rows, quiet)) | {"samples": len(rows)}


def rows_to_score(encoder: FrozenModel, split: Split, config: EvalConfig) -> pa.Table:
    source = encoder.source
    rows = grouped_rows(source, config.group)
    held_out = split == "val" and not source.count("val")
    labelled_rows(source, "train" if held_out else split, rows)
    train, scored, _ = given_partition(rows, split, config.seed, source.name)
    check_score(rows, [(train, scored)], config, source.name)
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
    with progress(None if quiet else f"Classifying {encoder.source.name}", len(rows)) as advance:
        return predictions_of(encoder, encoder.run(rows, advance)["logits"]), truth
