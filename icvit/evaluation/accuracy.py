"""Scores of a finetuned model's own predictions."""

from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from icvit.console import progress
from icvit.data.labels import class_numbers, labelled_rows, train_and_validation
from icvit.errors import require
from icvit.evaluation.config import EvalConfig, Split
from icvit.evaluation.details import detailed_scores
from icvit.evaluation.encoder import Encoder
from icvit.evaluation.metrics import decide, score
from icvit.evaluation.partitions import regrouped


def accuracy(encoder: Encoder, split: Split, config: EvalConfig) -> dict[str, Any]:
    rows = regrouped(rows_to_score(encoder, split), config.group, encoder.source.name)
    return detailed_scores(*_classify(encoder, rows, quiet=False), encoder.classes, rows["group"], config.seed)


def score_rows(encoder: Encoder, rows: pa.Table, quiet: bool = False) -> dict[str, Any]:
    return score(*_classify(encoder, rows, quiet)) | {"samples": len(rows)}


def rows_to_score(encoder: Encoder, split: Split) -> pa.Table:
    require(
        encoder.classes, "These weights have no classifier. Run `icvit finetune` first, or use `eval knn` or `linear`."
    )
    if split == "test":
        return labelled_rows(encoder.source, "test")
    return train_and_validation(encoder.source, held_out_seed(encoder))[1]


def held_out_seed(encoder: Encoder) -> int:
    """Without a val split, a finetuned model's validation rows must be the very ones that its run held out."""
    recipe = encoder.description.recipe
    require(
        encoder.source.count("val") or recipe.get("keep") == "best",
        f"{encoder.source.name} has no val split, and these weights were trained on all of its train rows.",
    )
    return recipe.get("seed", 0)


def truth_of(encoder: Encoder, rows: pa.Table) -> Tensor:
    return torch.from_numpy(class_numbers(rows, encoder.classes, encoder.source.name, encoder.multi_label))


def predictions_of(encoder: Encoder, logits: Tensor) -> Tensor:
    name = encoder.source.name
    require(logits.isfinite().all(), f"The predictions for {name} are not all finite. Try precision=fp32.")
    return decide(logits, encoder.multi_label)


def _classify(encoder: Encoder, rows: pa.Table, quiet: bool) -> tuple[Tensor, Tensor]:
    """Predictions and truth. Labels are checked first, as predictions take long."""
    truth = truth_of(encoder, rows)
    with progress(None if quiet else f"Classifying {encoder.source.name}", len(rows)) as advance:
        return predictions_of(encoder, encoder.run(rows, advance)["logits"]), truth
