"""Watching the rank of a batch's features, which falls if pretraining collapses."""

import math

import torch
from torch import Tensor

from icvit.training.config import TrainingConfig
from icvit.training.objective import Objective

MAX_ROWS, LEAST_ROWS = 256, 8  # images that collapse is measured on, and that it takes to tell


def measure(features: Tensor) -> dict[str, float]:
    """The effective rank (Roy and Vetterli) of (B, D): at most the batch size less one, and the width."""
    spread = features[:MAX_ROWS].double().cpu()
    if not spread.isfinite().all():
        return {}
    strengths = torch.linalg.svdvals(spread - spread.mean(dim=0))
    return {"feature_rank": torch.special.entr(strengths / strengths.sum().clamp(min=1e-12)).sum().exp().item()}


def diagnose(row: dict[str, float], rows_measured: int) -> str | None:
    if rows_measured >= LEAST_ROWS and row.get("feature_rank", math.inf) < 2:
        return "dimensional collapse: the features of all images lie along one line. Lower optimizer.lr."
    return None


class WatchedObjective(Objective):
    """A subclass calls `watch` in each step."""

    config: TrainingConfig
    watched: Tensor | None = None
    diagnose = staticmethod(diagnose)

    def watch(self, features: Tensor) -> None:
        """(B, D), a row for each image. Into a tensor that stays, as a replayed step assigns nothing."""
        self.watched = (torch.empty_like(features) if self.watched is None else self.watched).copy_(features.detach())

    def report(self) -> dict[str, float]:
        return {} if self.watched is None else measure(self.watched)

    def concern(self, row: dict[str, float]) -> str | None:
        warmup = self.config.optimizer.warmup * (self.config.steps or 0)
        settled = row["step"] > max(50, warmup)  # an untrained net looks collapsed
        return self.diagnose(row, len(self.watched)) if settled and self.watched is not None else None
