"""Least squares with an L2 penalty, as the linear probe for numbers and for the pixels of label rasters.

One eigendecomposition gives the solution for every penalty, so nothing is trained and there is no rate to choose.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from icvit.evaluation.standardizing import ROWS_AT_A_TIME, moments

PENALTIES = tuple(10.0 ** (half / 2) for half in range(6, -13, -1))  # against the mean loss; a tie takes the larger


class Readout(NamedTuple):
    weight: Tensor  # (F, K), in float64
    bias: Tensor  # (K,)
    penalty: float

    def __call__(self, features: Tensor) -> Tensor:
        """(n, F) -> (n, K)."""
        return torch.cat([part.double() @ self.weight + self.bias for part in features.split(ROWS_AT_A_TIME)])


def fit_ridge(features: Tensor, goals: Tensor, train: np.ndarray, validation: np.ndarray) -> Readout:
    """From (n, F) to (n, K), with the penalty that does best on the `validation` rows.

    Those of them that are in `train` too are held out while choosing, and learned from afterwards.
    """
    held, chosen_on = features[validation], np.setdiff1d(train, validation)
    readouts = _solve(features, goals, chosen_on, PENALTIES)
    best = min(readouts, key=lambda readout: float((readout(held) - goals[validation]).square().sum()))
    return best if len(chosen_on) == len(train) else _solve(features, goals, train, [best.penalty])[0]


def _solve(
    features: Tensor, goals: Tensor, rows: np.ndarray, penalties: tuple[float, ...] | list[float]
) -> list[Readout]:
    """On standardised features. The matrix that is decomposed has a side of their count or the rows', the lesser."""
    mean, std = (part.double() for part in moments(features, rows))
    centre, count = goals[rows].double().mean(dim=0), len(rows)

    def standard(some: np.ndarray | Tensor) -> Tensor:
        return (features[some].double() - mean) / std

    if count < len(mean):
        inputs = standard(rows)
        gram, products = inputs @ inputs.T, goals[rows] - centre
    else:
        inputs, gram, products = None, mean.new_zeros(len(mean), len(mean)), mean.new_zeros(len(mean), len(centre))
        for batch in torch.from_numpy(rows).split(ROWS_AT_A_TIME):
            part = standard(batch)
            gram.addmm_(part.T, part)
            products.addmm_(part.T, goals[batch] - centre)
    values, vectors = torch.linalg.eigh(gram)
    rotated, readouts = vectors.T @ products, []
    for penalty in penalties:
        solution = vectors @ (rotated / (values + penalty * count)[:, None])
        weight = (solution if inputs is None else inputs.T @ solution) / std[:, None]
        readouts.append(Readout(weight, centre - mean @ weight, penalty))
    return readouts
