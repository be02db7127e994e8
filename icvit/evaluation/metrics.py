"""Scores of predicted classes, as fractions."""

import torch
from torch import Tensor


def score(predictions: Tensor, truth: Tensor) -> dict[str, float]:
    """Accuracy, and F1 averaged over the classes that occur in the truth."""
    classes = int(max(predictions.max(), truth.max())) + 1
    hits, true, predicted = (
        torch.bincount(values, minlength=classes).double()
        for values in (truth[predictions == truth], truth, predictions)
    )
    return {
        "accuracy": float(hits.sum() / len(truth)),
        "macro_f1": float((2 * hits / (true + predicted))[true > 0].mean()),
    }
