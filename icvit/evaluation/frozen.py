"""The protocols that score a frozen encoder on one labelled source."""

from typing import Any, Literal

import pyarrow as pa
import torch
from torch import Tensor

from icvit.console import progress
from icvit.data.labels import class_numbers, classes_of, labelled_rows, train_and_validation
from icvit.errors import require
from icvit.evaluation.config import EvalConfig
from icvit.evaluation.encoder import Encoder
from icvit.evaluation.knn import knn_predict
from icvit.evaluation.linear import choose_penalty, fit_probe
from icvit.evaluation.metrics import score

Split = Literal["val", "test"]


def knn(encoder: Encoder, split: Split, config: EvalConfig) -> dict[str, Any]:
    source = encoder.source
    if split == "val":
        train, scored = train_and_validation(source, config.seed)
    else:
        train, scored = labelled_rows(source, "train"), labelled_rows(source, "test")
    (known, labels), (queries, truth) = examples(encoder, [train, scored], classes_of(train))
    return score(knn_predict(known, labels, queries, config.knn), truth) | {"samples": len(truth), "k": config.knn.k}


def linear(encoder: Encoder, split: Split, config: EvalConfig) -> dict[str, Any]:
    source = encoder.source
    tables = list(train_and_validation(source, config.seed))
    if split == "test":
        tables.append(labelled_rows(source, "test"))
    classes = classes_of(tables[0])
    train, validation, *test = examples(encoder, tables, classes)
    penalty = choose_penalty(*train, *validation, len(classes))
    if test and not source.count("val"):  # the held-out rows have served, and go back to the train split
        train = torch.cat([train[0], validation[0]]), torch.cat([train[1], validation[1]])
    queries, truth = test[0] if test else validation
    predictions = fit_probe(*train, len(classes), penalty).predict(queries)
    return score(predictions, truth) | {"samples": len(truth), "penalty": penalty}


def examples(
    encoder: Encoder, tables: list[pa.Table], classes: list[str], quiet: bool = False
) -> list[tuple[Tensor, Tensor]]:
    """Features (n, F) and class numbers (n,) of each table. Labels are checked first, as features take long."""
    name = encoder.source.name
    labels = [torch.from_numpy(class_numbers(rows, classes, name)) for rows in tables]
    with progress(None if quiet else f"Embedding {name}", sum(map(len, tables))) as advance:
        outputs = encoder.run(pa.concat_tables(tables), advance)
    features = encoder.join_channels(outputs["features"])
    require(features.isfinite().all(), f"The features of {name} are not all finite. Try precision=fp32.")
    return list(zip(features.split([len(rows) for rows in tables]), labels, strict=True))
