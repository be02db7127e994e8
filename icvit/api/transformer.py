"""A frozen model as a step of a scikit-learn pipeline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from icvit import hardware
from icvit.api.arrays import Batch, as_images, measure
from icvit.api.model import load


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
            images = as_images(X, model.channels)
            names = model.channels or [f"c{number}" for number in range(len(images[0]))]
            model.inference.statistics = measure(images, names, model.inference.nodata)
        self.model_ = model.to(hardware.find_device())
        return self

    def transform(self, X: Batch) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.embed(X)
