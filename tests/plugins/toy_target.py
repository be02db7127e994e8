"""A target in one file: the number in the label column."""

import numpy as np

from icvit.targets.base import Target


class Number(Target):
    name, measure = "number", "r2"

    def names(self, rows):
        return ["value"]

    def read(self, rows, names, source_name):
        return np.array(rows["label"].to_pylist(), np.float32)[:, None]

    def losses(self, logits, truth, weights, smoothing):
        return (self.predict(logits) - truth).square().mean(dim=1)

    def predict(self, logits):
        return logits + 1.5

    def score(self, predictions, truth):
        return {"r2": float(1 - (predictions - truth).square().mean() / truth.var(correction=0))}
