"""A target in one file: a count in the manifest's column `spots`, learned with a Poisson loss."""

import numpy as np
import torch.nn.functional as F

from icvit.targets.base import Target


class Count(Target):
    name, measure, column = "count", "negative_error", "meta.spots"

    def names(self, rows, source):
        return ["spots"]

    def read(self, rows, names, source_name):
        return np.array(rows["meta.spots"].to_pylist(), np.float32)[:, None]

    def losses(self, logits, truth, weights, smoothing):
        return F.poisson_nll_loss(logits, truth, reduction="none").mean(dim=1)

    def predict(self, logits):
        return logits.exp()

    def score(self, predictions, truth):
        return {"negative_error": -float((predictions - truth).abs().mean())}
