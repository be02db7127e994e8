"""A measurement as a target: regression. Predictions and errors are in the measurement's own units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from icvit.data.shards import Source
from icvit.errors import require
from icvit.models.classifier import Head, Regressor
from icvit.models.config import ViTConfig
from icvit.targets.base import Target
from icvit.targets.details import intervals
from icvit.targets.train_labels import TrainLabels

PLOTTED = 500  # rows whose truth and prediction a result keeps, for the report
COARSEST_STEP = 0.01  # between two float32 predictions, in standard deviations of the truth


class Number(Target):
    """Truth and predictions are (n, 1)."""

    name, measure, column = "number", "r2", "target"
    outputs_noun, head = "measurements", Regressor

    def names(self, rows: pa.Table, source: Source) -> list[str]:
        assert source.manifest.target
        return [source.manifest.target.column]

    def read(self, rows: pa.Table, names: Sequence[str], source_name: str) -> np.ndarray:
        return np.array(rows["target"])[:, None].copy()

    def defaults(self, sources: Sequence[Source], vit: ViTConfig, frozen: bool) -> dict[str, Any]:
        """Flips and turns alone. A mirrored border or a part of another image would change an area or a count."""
        return {"distort.slide": 0.0, "mix.strength": 0.0}

    def span(self, source: Source) -> int | None:
        """All images are resized by one factor, or a small one would pass for a large one."""
        return max(*source.manifest.height, *source.manifest.width)

    def train_labels(self, source: Source, rows: pa.Table) -> TrainLabels:
        labels = super().train_labels(source, rows)
        least, most, std = labels.targets.min(), labels.targets.max(), labels.targets.std()
        require(
            least == most or np.finfo(np.float32).eps * max(-least, most) <= COARSEST_STEP * std,
            f"The train rows of {source.name} hold numbers from {least:.15g} to {most:.15g}, and a prediction has only "
            f"7 digits to tell them apart. Subtract {least:.15g} from the column, and pack it again.",
        )
        return labels

    def calibrate(self, head: Head, outputs: slice, labels: TrainLabels) -> None:
        assert isinstance(head, Regressor)
        head.mean[outputs], head.std[outputs] = float(labels.targets.mean()), float(labels.targets.std())

    def loss_weights(self, labels: TrainLabels, balance: bool) -> np.ndarray:
        """They make the error that of standardised targets, so any unit trains alike."""
        return 1 / labels.targets.std(axis=0)

    def losses(self, logits: Tensor, truth: Tensor, weights: Tensor, smoothing: float) -> Tensor:
        return ((logits - truth.to(logits.dtype)) * weights).square().mean(dim=1)

    def score(self, predictions: Tensor, truth: Tensor) -> dict[str, float]:
        return number_scores(error_terms(predictions, truth).sum(axis=0))

    def details(
        self, predictions: Tensor, truth: Tensor, names: Sequence[str], groups: pa.ChunkedArray, seed: int
    ) -> dict[str, Any]:
        shown = np.random.default_rng(seed).permutation(len(truth))[:PLOTTED]
        return (
            super().details(predictions, truth, names, groups, seed)
            | intervals(error_terms(predictions, truth), groups, seed, number_scores)
            | {"target": names[0], "pairs": np.column_stack([truth[shown], predictions[shown]]).tolist()}
        )


def error_terms(predictions: Tensor, truth: Tensor) -> np.ndarray:
    """(n, 5), whose sums over any rows give their scores."""
    true = truth.double().numpy()[:, 0]
    require(np.ptp(true) > 0, "The rows to be scored all have one value, which gives no R². Add rows with others.")
    errors, centred = predictions.double().numpy()[:, 0] - true, true - true.mean()
    return np.column_stack([np.ones(len(true)), abs(errors), errors**2, centred, centred**2])


def number_scores(sums: np.ndarray) -> dict[str, float]:
    absolute, squared, mean, mean_square = sums[1:] / sums[0]
    variance = mean_square - mean**2
    r2 = 1 - squared / variance if variance > 1e-9 * mean_square else np.nan  # a resample may hold one value
    return {"r2": float(r2), "mae": float(absolute), "rmse": float(squared**0.5)}
