"""Classes as a target: one for each image, or several. Scores are fractions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import Tensor

from icvit.data.labels import tells_classes_apart
from icvit.data.shards import SEPARATOR, Source, each_label
from icvit.errors import UserError
from icvit.targets.base import Target
from icvit.targets.details import class_details, macro_f1
from icvit.targets.train_labels import TrainLabels


class SingleLabel(Target):
    """Truth and predictions are class numbers, (n,)."""

    name, measure, column = "single-label", "accuracy", "label"
    truth_noun, outputs_noun = "class", "classes"

    def labels(self, rows: pa.Table) -> tuple[np.ndarray, pa.Array]:
        """The row that each label belongs to, and the labels."""
        return np.arange(len(rows)), rows["label"]

    def names(self, rows: pa.Table, source: Source | None = None) -> list[str]:
        return sorted(self.labels(rows)[1].unique().to_pylist())

    def read(self, rows: pa.Table, names: Sequence[str], source_name: str) -> np.ndarray:
        owners, labels = self.labels(rows)
        numbers = pc.index_in(labels, pa.array(names, pa.string()))
        if numbers.null_count:
            first = pc.index(numbers.is_null(), True).as_py()
            raise UserError(
                f"{source_name}: the class '{labels[first]}' of '{rows['id'][owners[first]]}' is absent from training. "
                "Correct the label, or add train rows of that class."
            )
        return numbers.to_numpy().astype(np.int64)

    def varies(self, rows: pa.Table, source: Source, names: Sequence[str]) -> bool:
        self.read(rows, names, source.name)  # refuses an unknown class
        return tells_classes_apart(rows)

    def loss_weights(self, labels: TrainLabels, balance: bool) -> np.ndarray:
        outputs = len(labels.classes)
        return self.balancing_weights(labels.targets, outputs) if balance else np.ones(outputs)

    def balancing_weights(self, truth: np.ndarray, outputs: int) -> np.ndarray:
        return len(truth) / (outputs * np.bincount(truth))

    def losses(self, logits: Tensor, truth: Tensor, weights: Tensor, smoothing: float) -> Tensor:
        return weights[truth] * F.cross_entropy(logits, truth, reduction="none", label_smoothing=smoothing)

    def probabilities(self, logits: Tensor) -> Tensor:
        """Along the second axis."""
        return logits.softmax(dim=1)

    def indicators(self, labels: Tensor, classes: int) -> Tensor:
        """Truth or predictions -> (n, classes), true for each class of a row."""
        return labels[:, None] == torch.arange(classes, device=labels.device)

    def predict(self, logits: Tensor) -> Tensor:
        return logits.argmax(dim=-1)

    def score(self, predictions: Tensor, truth: Tensor) -> dict[str, float]:
        right, classes = truth[predictions == truth], int(max(predictions.max(), truth.max())) + 1
        counts = (np.bincount(values.numpy(), minlength=classes) for values in (right, truth, predictions))
        return {"accuracy": len(right) / len(truth), "macro_f1": macro_f1(*counts)}

    def details(
        self, predictions: Tensor, truth: Tensor, names: Sequence[str], groups: pa.ChunkedArray, seed: int
    ) -> dict[str, Any]:
        return self.score(predictions, truth) | class_details(predictions, truth, names, groups, seed)

    def columns(self, logits: Tensor, names: Sequence[str]) -> dict[str, Any]:
        chosen, chances = self.indicators(self.predict(logits), len(names)), self.probabilities(logits)
        columns = {f"probability_{name}": chances[:, number].numpy() for number, name in enumerate(names)}
        return {
            "prediction": [SEPARATOR.join(names[n] for n in np.flatnonzero(row).tolist()) for row in chosen.numpy()]
        } | columns


class MultiLabel(SingleLabel):
    """The truth is (n, classes) of booleans. Predictions are as many numbers, above 0 for the predicted classes."""

    name, measure = "multi-label", "mean_average_precision"

    def labels(self, rows: pa.Table) -> tuple[np.ndarray, pa.Array]:
        return each_label(rows["label"])

    def read(self, rows: pa.Table, names: Sequence[str], source_name: str) -> np.ndarray:
        present = np.zeros((len(rows), len(names)), bool)
        present[self.labels(rows)[0], super().read(rows, names, source_name)] = True
        return present

    def balancing_weights(self, truth: np.ndarray, outputs: int) -> np.ndarray:
        """They make each class's positives count as much as its negatives."""
        return (~truth).sum(axis=0).clip(min=1) / truth.sum(axis=0)

    def losses(self, logits: Tensor, truth: Tensor, weights: Tensor, smoothing: float) -> Tensor:
        goals = truth.to(logits.dtype) * (1 - smoothing) + smoothing / 2
        return F.binary_cross_entropy_with_logits(logits, goals, pos_weight=weights, reduction="none").mean(dim=1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def indicators(self, labels: Tensor, classes: int) -> Tensor:
        return labels > 0

    def predict(self, logits: Tensor) -> Tensor:
        return logits

    def score(self, predictions: Tensor, truth: Tensor) -> dict[str, float]:
        """Accuracy counts the images with every label right."""
        from sklearn.metrics import average_precision_score  # slow to import, and only needed here

        predicted, occurs = predictions > 0, truth.any(dim=0)
        return {
            "accuracy": float((predicted == truth).all(dim=1).double().mean()),
            "macro_f1": macro_f1(*(part.sum(dim=0).numpy() for part in (predicted & truth, truth, predicted))),
            "mean_average_precision": float(average_precision_score(truth[:, occurs], predictions[:, occurs])),
        }


def class_target(rows: pa.Table) -> SingleLabel:
    """The target that these rows' labels need."""
    return MultiLabel() if pc.any(pc.match_substring(rows["label"], SEPARATOR)).as_py() else SingleLabel()


def target_of(truth: Tensor) -> SingleLabel:
    return MultiLabel() if truth.ndim == 2 else SingleLabel()


def score(predictions: Tensor, truth: Tensor) -> dict[str, float]:
    return target_of(truth).score(predictions, truth)
