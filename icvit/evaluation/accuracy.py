"""Scores of a finetuned model's own predictions."""

from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from icvit.console import progress
from icvit.data.groups import grouped_rows
from icvit.data.labels import labelled_rows
from icvit.errors import require
from icvit.evaluation.config import EvalConfig, Split
from icvit.evaluation.partitions import given_partition
from icvit.evaluation.soundness import check_score
from icvit.inference.encoder import Encoder


def accuracy(encoder: Encoder, split: Split, config: EvalConfig) -> dict[str, Any]:
    rows = rows_to_score(encoder, split, config)
    return encoder.target.details(*_classify(encoder, rows, quiet=False), encoder.classes, rows["group"], config.seed)


def score_rows(encoder: Encoder, rows: pa.Table, quiet: bool = False) -> dict[str, Any]:
    return encoder.target.score(*_classify(encoder, rows, quiet)) | {"samples": len(rows)}


def rows_to_score(encoder: Encoder, split: Split, config: EvalConfig) -> pa.Table:
    require(
        encoder.classes, "These weights have no classifier. Run `icvit finetune` first, or use `eval knn` or `linear`."
    )
    source = encoder.source
    rows = grouped_rows(source, config.group)
    held_out = split == "val" and not source.count("val")
    labelled_rows(source, "train" if held_out else split, rows)
    train, scored, _ = given_partition(rows, split, config.seed, source.name)
    check_score(rows, [(train, scored)], config, source.name)
    return rows.take(scored)


def truth_of(encoder: Encoder, rows: pa.Table) -> Tensor:
    return torch.from_numpy(encoder.target.read(rows, encoder.classes, encoder.source.name))


def predictions_of(encoder: Encoder, logits: Tensor) -> Tensor:
    name = encoder.source.name
    require(logits.isfinite().all(), f"The predictions for {name} are not all finite. Try precision=fp32.")
    return encoder.target.predict(logits)


def _classify(encoder: Encoder, rows: pa.Table, quiet: bool) -> tuple[Tensor, Tensor]:
    """Predictions and truth. Labels are checked first, as predictions take long."""
    truth = truth_of(encoder, rows)
    with progress(None if quiet else f"Classifying {encoder.source.name}", len(rows)) as advance:
        return predictions_of(encoder, encoder.run(rows, advance)["logits"]), truth
