"""The interface of what a finetuned model predicts."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from torch import Tensor

from icvit import plugins
from icvit.data.augment.distortions import DistortConfig, Distortions
from icvit.data.augment.views import Views
from icvit.data.shards import Source
from icvit.models.classifier import Classifier, Head
from icvit.models.config import ViTConfig
from icvit.targets.train_labels import TrainLabels


class Target:
    """The model has an output for each of a source's `names`. Truth and predictions have a row for each image."""

    name: str
    measure: str  # the score that choices are made by; higher is better
    column: str | None = None  # of a source's table, that every row must fill. With `label`, splits go by class
    truth_noun, outputs_noun = "value", "outputs"  # in messages and model cards
    head: type[Head] = Classifier
    per_pixel = False  # its model is applied in windows, and gives a map
    fixed: ClassVar[dict[str, Any]] = {}  # settings that it cannot be trained without

    # Rows

    def names(self, rows: pa.Table, source: Source) -> list[str]:
        """The outputs that these train rows need, such as their classes."""
        raise NotImplementedError

    def read(self, rows: pa.Table, names: Sequence[str], source_name: str) -> np.ndarray:
        """The truth."""
        raise NotImplementedError

    def varies(self, rows: pa.Table, source: Source, names: Sequence[str]) -> bool:
        """Whether the rows can tell a good model from one that always gives the same answer."""
        truth = self.read(rows, names, source.name)
        return bool((truth != truth[:1]).any())

    # Geometry

    def defaults(self, sources: Sequence[Source], vit: ViTConfig, frozen: bool) -> dict[str, Any]:
        """Settings by dotted key, which hold unless the user gives others. `frozen` says that the backbone is."""
        return {}

    def span(self, source: Source) -> int | None:
        """The side, in stored pixels, that the model's input always covers. With None, each image fills it."""
        return None

    def examples(self, rows: pa.Table, size: int) -> int:
        """How many inputs of this `size` make one pass over the rows."""
        return len(rows)

    def train_labels(self, source: Source, rows: pa.Table) -> TrainLabels:
        return TrainLabels(source, rows, self)

    def move(self, truth: Tensor, views: Views, distortions: Distortions, config: DistortConfig) -> Tensor:
        """A batch's truth, once its images have been augmented."""
        return truth

    # Training

    def calibrate(self, head: Head, outputs: slice, labels: TrainLabels) -> None:
        """Tell a new head about the train rows of the source that has these `outputs`."""

    def loss_weights(self, labels: TrainLabels, balance: bool) -> np.ndarray:
        """(outputs,). `balance` is the setting `loss.balance`."""
        return np.ones(len(labels.classes))

    def losses(self, logits: Tensor, truth: Tensor, weights: Tensor, smoothing: float) -> Tensor:
        """(n, outputs) -> (n,). `weights` are the `loss_weights`."""
        raise NotImplementedError

    # Results

    def predict(self, logits: Tensor) -> Tensor:
        """(..., outputs) -> predictions."""
        return logits

    def score(self, predictions: Tensor, truth: Tensor) -> dict[str, float]:
        raise NotImplementedError

    def details(
        self, predictions: Tensor, truth: Tensor, names: Sequence[str], groups: pa.ChunkedArray, seed: int
    ) -> dict[str, Any]:
        """The result of `icvit eval`."""
        return self.score(predictions, truth) | {"samples": len(truth), "measure": self.measure}

    def columns(self, logits: Tensor, names: Sequence[str]) -> dict[str, Any]:
        """For the tables of `icvit predict` and `icvit embed`. By default, there is a prediction for each output."""
        return {
            f"prediction_{name}": values for name, values in zip(names, self.predict(logits).numpy().T, strict=True)
        }


def choose_target(name: str | None, multi_label: bool | None = False) -> Target:
    """By the settings `classifier.target` and `classifier.multi_label`."""
    name = name or ("multi-label" if multi_label else "single-label")
    return plugins.choose(plugins.implementations(Target), name, "classifier.target")()


def packed_target(source: Source) -> str | None:
    """The name of the target that `icvit shards --target` gave the source. None is classes."""
    return source.manifest.target.kind if source.manifest.target else None
