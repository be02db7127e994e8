"""Scores of a finetuned model's own predictions."""

from typing import Any

import pyarrow as pa
import torch

from icvit.console import progress
from icvit.data.labels import class_numbers, labelled_rows, train_and_validation
from icvit.errors import require
from icvit.evaluation.config import EvalConfig
from icvit.evaluation.encoder import Encoder
from icvit.evaluation.frozen import Split
from icvit.evaluation.metrics import score, score_multi_label


def accuracy(encoder: Encoder, split: Split, config: EvalConfig) -> dict[str, Any]:
    require(
        encoder.classes, "These weights have no classifier. Run `icvit finetune` first, or use `eval knn` or `linear`."
    )
    if split == "test":
        return score_rows(encoder, labelled_rows(encoder.source, "test"))
    # Without a val split, these must be the very rows that finetuning held out.
    recipe = encoder.description.recipe
    require(
        encoder.source.count("val") or recipe["keep"] == "best",
        f"{encoder.source.name} has no val split, and these weights were trained on all of its train rows.",
    )
    return score_rows(encoder, train_and_validation(encoder.source, recipe["seed"])[1])


def score_rows(encoder: Encoder, rows: pa.Table, quiet: bool = False) -> dict[str, Any]:
    name = encoder.source.name
    truth = torch.from_numpy(class_numbers(rows, encoder.classes, name, encoder.multi_label))
    with progress(None if quiet else f"Classifying {name}", len(rows)) as advance:
        logits = encoder.run(rows, advance)["logits"]
    require(logits.isfinite().all(), f"The predictions for {name} are not all finite. Try precision=fp32.")
    scores = score_multi_label(logits, truth) if encoder.multi_label else score(logits.argmax(dim=1), truth)
    return scores | {"samples": len(rows)}
