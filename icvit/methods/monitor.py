"""The running k-NN score of a pretraining run, on validation rows, beside the score it started from."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from icvit.console import say
from icvit.data.labels import has_labels, train_and_validation
from icvit.data.order import Stream, generator
from icvit.data.shards import Source
from icvit.errors import UserError, require
from icvit.evaluation.config import KnnConfig
from icvit.evaluation.knn import knn_predict
from icvit.evaluation.partitions import require_several
from icvit.evaluation.soundness import require_several_scored
from icvit.inference.config import FeatureConfig
from icvit.inference.frozen_model import FrozenModel
from icvit.methods.base import Method
from icvit.models.vit import ViT
from icvit.targets.classes import SingleLabel, score

PLANES_PER_IMAGE = 0.1  # keeps the running k-NN to a small part of a run's time
MAX_SOURCES = 8
MIN_ROWS, MAX_ROWS = 100, 5000  # of a source


class KnnMonitor:
    def __init__(
        self,
        encoders: Sequence[FrozenModel],
        planes: int,
        seed: int,
        first_row: dict[str, float],
        first_release: bool = False,
    ) -> None:
        """Each score embeds about `planes` single-channel images. `first_row` holds the scores at step 0, if known."""
        self.at_start = first_row
        self.watched: list[tuple[FrozenModel, list[pa.Table], list[str]]] = []
        for encoder in encoders:
            if len(self.watched) < MAX_SOURCES and has_labels(encoder.source):
                rows = planes // (min(len(encoders), MAX_SOURCES) * len(encoder.channels))
                try:
                    limit = int(np.clip(rows, MIN_ROWS, MAX_ROWS))
                    self.watched.append((encoder, *_choose_rows(encoder, limit, seed, first_release)))
                except UserError as error:  # pretraining needs no labels, so this is no reason to stop
                    say(f"No running k-NN score for {encoder.source.name}. {error}")

    def __call__(self, step: int) -> dict[str, float]:
        scores = {}
        for encoder, tables, classes in self.watched:
            train, (queries, truth) = (_examples(encoder, rows, classes) for rows in tables)
            scores[f"knn/{encoder.source.name}"] = score(knn_predict(*train, queries, KnnConfig()), truth)["accuracy"]
        if step == 0:
            self.at_start = scores
        if scores:
            parts = [
                f"{name.removeprefix('knn/')} {value:.1%}"
                + (f" (from {self.at_start[name]:.1%})" if step and name in self.at_start else "")
                for name, value in scores.items()
            ]
            say(f"Validation k-NN {f'at step {step}' if step else 'before training'}: {', '.join(parts)}")
        return scores


def monitor(method: Method[Any], backbone: ViT, sources: Sequence[Source], first_row: dict[str, float]) -> KnnMonitor:
    config = method.config
    encoders = [method.encoder(backbone, source) for source in sources if config.eval_every and source.seems_labelled()]
    planes = int(PLANES_PER_IMAGE * (config.steps or 0) * config.batch_size)
    return KnnMonitor(encoders, planes, config.seed, first_row, method.first_release)


def _examples(encoder: FrozenModel, rows: pa.Table, classes: list[str]) -> tuple[Tensor, Tensor]:
    """Features (n, F) and class numbers (n,). Levels are left out, as training does not change them."""
    outputs = encoder.run(rows, forward=lambda inputs: encoder(inputs, FeatureConfig(levels=False)))
    name, features = encoder.source.name, outputs["features"].flatten(1)
    require(features.isfinite().all(), f"The features of {name} are not all finite. Try precision=fp32.")
    return features, torch.from_numpy(SingleLabel().read(rows, classes, name))


def _choose_rows(encoder: FrozenModel, limit: int, seed: int, first_release: bool) -> tuple[list[pa.Table], list[str]]:
    tables = train_and_validation(encoder.source, seed, first_release)
    classes = SingleLabel().names(tables[0])
    require_several(classes, encoder.source.name)
    require_several_scored(tables[1], encoder.source.name)
    SingleLabel().read(tables[1], classes, encoder.source.name)
    rng = generator(seed, Stream.HOLDOUT, 1)
    counts = limit * 2 // 3, limit // 3
    return [rows.take(np.sort(rng.permutation(len(rows))[:n])) for rows, n in zip(tables, counts, strict=True)], classes
