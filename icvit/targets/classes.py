"""Scores of predicted classes, as fractions.

With one label an image, predictions and truth are class numbers (n,). With several, the truth is (n, classes) of
booleans, and predictions are as many numbers, above 0 for the classes that are predicted.
"""

import torch
from torch import Tensor


def decide(logits: Tensor, multi_label: bool) -> Tensor:
    """(..., classes) -> predictions."""
    return logits if multi_label else logits.argmax(dim=-1)


def score(predictions: Tensor, truth: Tensor) -> dict[str, float]:
    """Accuracy, and F1 averaged over the classes that occur in the truth."""
    if truth.ndim == 2:
        return _score_multi_label(predictions, truth)
    classes = int(max(predictions.max(), truth.max())) + 1
    hits, true, predicted = (
        torch.bincount(values, minlength=classes).double()
        for values in (truth[predictions == truth], truth, predictions)
    )
    return {
        "accuracy": float(hits.sum() / len(truth)),
        "macro_f1": float((2 * hits / (true + predicted))[true > 0].mean()),
    }


def main_measure(truth: Tensor) -> str:
    """The score that choices are made by."""
    return "mean_average_precision" if truth.ndim == 2 else "accuracy"


def _score_multi_label(logits: Tensor, truth: Tensor) -> dict[str, float]:
    """Accuracy counts the images with every label right."""
    from sklearn.metrics import average_precision_score  # slow to import, and only needed here

    predicted, occurs = logits > 0, truth.any(dim=0)
    f1 = 2 * (predicted & truth).sum(dim=0) / (predicted.sum(dim=0) + truth.sum(dim=0))
    return {
        "accuracy": float((predicted == truth).all(dim=1).double().mean()),
        "macro_f1": float(f1[occurs].mean()),
        "mean_average_precision": float(average_precision_score(truth[:, occurs], logits[:, occurs])),
    }
