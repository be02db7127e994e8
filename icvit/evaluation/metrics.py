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


def score_multi_label(logits: Tensor, truth: Tensor) -> dict[str, float]:
    """For (n, classes). Accuracy counts the images with every label right; means are over classes that occur."""
    from sklearn.metrics import average_precision_score  # slow to import, and only needed here

    predicted, occurs = logits > 0, truth.any(dim=0)
    f1 = 2 * (predicted & truth).sum(dim=0) / (predicted.sum(dim=0) + truth.sum(dim=0))
    return {
        "accuracy": float((predicted == truth).all(dim=1).double().mean()),
        "macro_f1": float(f1[occurs].mean()),
        "mean_average_precision": float(average_precision_score(truth[:, occurs], logits[:, occurs])),
    }
