"""A frozen model as a step of a scikit-learn pipeline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from icvit import hardware
from icvit.api.model import Batch, load


class Embedder(TransformerMixin, BaseEstimator):
    """Images (n, C, H, W) in stored units -> features (n, F). The parameters are those of `icvit.load`.

    With stats="data", `fit` measures each channel on the images that it is given. It never trains the model.
    """

    def __init__(
        self,
        weights: str | Path,
        *,
        settings: Sequence[str] = (),
        channels: Sequence[str] | None = None,
        stats: str | Path | None = None,
        source: str | None = None,
    ) -> None:
        self.weights, self.settings, self.channels, self.stats, self.source = weights, settings, channels, stats, source

    def fit(self, X: Batch, y: object = None) -> Self:
        stats = "per-image" if self.stats == "data" else self.stats  # until the images are measured, just below
        model = load(self.weights, *self.settings, channels=self.channels, stats=stats, source=self.source)
        if self.stats == "data":
            model.prepare(X[:1])  # refuses images of the wrong shape
            model.scale_by(*_moments(X))
        self.model_ = model.to(hardware.pick_device())
        return self

    def transform(self, X: Batch) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.embed(X)


def _moments(images: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and standard deviation over its valid pixels, an image at a time."""

    def average(power: int, centre: np.ndarray | float) -> np.ndarray:
        total, count = np.zeros(len(images[0])), np.zeros(len(images[0]))
        for image in images:
            pixels = np.ma.masked_invalid(np.ma.asarray(image, np.float64)).reshape(len(total), -1)
            total += ((pixels.T - centre) ** power).filled(0).sum(axis=0)
            count += pixels.count(axis=1)
        return total / count.clip(min=1)

    mean = average(1, 0.0)
    return mean, np.sqrt(average(2, mean))
