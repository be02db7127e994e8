"""The interface of what a finetuned model predicts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from icvit import plugins


class Target:
    """The model has an output for each of a source's `names`. Truth and predictions have a row for each image."""

    name: str
    measure: str  # the score that choices are made by; higher is better

    def names(self, rows: pa.Table) -> list[str]:
        """The outputs that these train rows need, such as their classes."""
        raise NotImplementedError

    def read(self, rows: pa.Table, names: Sequence[str], source_name: str) -> np.ndarray:
        """The truth."""
        raise NotImplementedError

    def balancing_weights(self, truth: np.ndarray, outputs: int) -> np.ndarray:
        """(outputs,), for `loss.balance`."""
        return np.ones(outputs)

    def losses(self, logits: Tensor, truth: Tensor, weights: Tensor, smoothing: float) -> Tensor:
        """(n, outputs) -> (n,). `weights` are the balancing ones, or ones."""
        raise NotImplementedError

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
        """For an embedding table. By default, there is a prediction for each output."""
        return {
            f"prediction_{name}": values for name, values in zip(names, self.predict(logits).numpy().T, strict=True)
        }


def choose_target(name: str | None, multi_label: bool | None) -> Target:
    """By the settings `classifier.target` and `classifier.multi_label`."""
    name = name or ("multi-label" if multi_label else "single-label")
    return plugins.choose(plugins.implementations(Target), name, "classifier.target")()
