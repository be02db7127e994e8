"""Signs that self-distillation has stopped learning. The loss alone does not show it."""

import math

import torch

from icvit.methods import rank
from icvit.methods.dino.prototypes import Targets
from icvit.methods.rank import LEAST_ROWS, MAX_ROWS


def measure(targets: Targets) -> dict[str, float]:
    """Signals from the teacher's targets for the cls tokens."""
    probabilities = targets._replace(features=targets.features[:MAX_ROWS, :1]).probabilities()[:, 0]
    if not probabilities.isfinite().all():
        return {}
    return {
        # As a share of the entropy of a uniform choice.
        "teacher_entropy": torch.special.entr(probabilities).sum(dim=1).mean().item() / math.log(len(targets.bias)),
        # Distinct favourite prototypes, as a share of the most there could be.
        "prototype_use": len(probabilities.argmax(dim=1).unique()) / min(probabilities.shape),
    }


def diagnose(row: dict[str, float], rows_measured: int) -> str | None:
    if row.get("teacher_entropy", 0) > 0.99:
        return (
            "uniform collapse: the teacher gives every prototype the same probability, so there is nothing to learn. "
            "Lower teacher.temperature or optimizer.lr, or use loss.targets=sinkhorn."
        )
    if rows_measured >= LEAST_ROWS and row.get("prototype_use", 1) * min(rows_measured, MAX_ROWS) <= 1:
        return (
            "collapse to one prototype: the teacher gives all images the same answer. "
            "Raise teacher.temperature, or use loss.targets=sinkhorn."
        )
    return rank.diagnose(row, rows_measured)
