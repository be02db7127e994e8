"""Signs that self-distillation has stopped learning. The loss alone does not show it."""

import math

import torch
from torch import Tensor

from icvit.methods.dino.prototypes import Targets

MAX_ROWS = 256  # images that the signals are measured on


def measure(features: Tensor, targets: Targets) -> dict[str, float]:
    """Signals from the teacher's cls features (B, D) and its targets for the same crops."""
    probabilities = targets._replace(features=targets.features[:MAX_ROWS, :1]).probabilities()[:, 0]
    spread = features[:MAX_ROWS].double().cpu()
    if not (spread.isfinite().all() and probabilities.isfinite().all()):
        return {}
    strengths = torch.linalg.svdvals(spread - spread.mean(dim=0))
    return {
        # As a share of the entropy of a uniform choice.
        "teacher_entropy": torch.special.entr(probabilities).sum(dim=1).mean().item() / math.log(len(targets.bias)),
        # Distinct favourite prototypes, as a share of the most there could be.
        "prototype_use": len(probabilities.argmax(dim=1).unique()) / min(probabilities.shape),
        # The effective rank (Roy and Vetterli): at most the batch size less one, and the width.
        "feature_rank": torch.special.entr(strengths / strengths.sum().clamp(min=1e-12)).sum().exp().item(),
    }


def diagnose(row: dict[str, float], rows_measured: int) -> str | None:
    if row.get("teacher_entropy", 0) > 0.99:
        return (
            "uniform collapse: the teacher gives every prototype the same probability, so there is nothing to learn. "
            "Lower teacher.temperature or optimizer.lr, or use loss.targets=sinkhorn."
        )
    if rows_measured < 8:  # too few images to tell the other two
        return None
    if row.get("prototype_use", 1) * min(rows_measured, MAX_ROWS) <= 1:
        return (
            "collapse to one prototype: the teacher gives all images the same answer. "
            "Raise teacher.temperature, or use loss.targets=sinkhorn."
        )
    if row.get("feature_rank", math.inf) < 2:
        return "dimensional collapse: the features of all images lie along one line. Lower optimizer.lr."
    return None
