"""How much of the features' variance a column explains, alone and beside the treatment."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse


class Share(NamedTuple):
    """R squared over all features. By chance is what as many groups explain of noise, on average."""

    alone: float
    alone_by_chance: float
    beyond: float | None  # what it adds to the treatment; None if the layout cannot tell the two apart
    beyond_by_chance: float | None


def one_hot(numbers: np.ndarray) -> sparse.csr_array:
    """(groups, n)."""
    groups = np.unique(numbers, return_inverse=True)[1]
    return sparse.csr_array((np.ones(len(groups), np.float32), (groups, np.arange(len(groups)))))


def group_means(values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    members = one_hot(numbers)
    return members @ values / members.sum(axis=1)[:, None]


def explained(values: np.ndarray, factor: np.ndarray, treatments: np.ndarray | None) -> Share:
    values = values - values.mean(axis=0, dtype=np.float64)
    total, count, levels = np.sum(values**2) or 1, len(values), one_hot(factor)
    sizes = levels.sum(axis=1)
    alone = float(np.sum((levels @ values) ** 2 / sizes[:, None]) / total), (len(sizes) - 1) / (count - 1)
    if treatments is None:
        return Share(*alone, None, None)
    # Least squares on what the treatments' means leave, of the features and of the factor (Frisch and Waugh).
    treated = one_hot(treatments).astype(np.float64)
    rest = values - treated.T @ group_means(values, treatments)
    overlap = levels @ treated.T
    normal = np.diag(sizes) - (overlap / treated.sum(axis=1) @ overlap.T).toarray()
    inverse, rank = linalg.pinvh(normal, atol=1e-8 * count, return_rank=True)
    if not rank:
        return Share(*alone, None, None)
    sums, left = levels @ rest, np.sum(rest**2) / total
    return Share(
        *alone, float(np.sum(sums * (inverse @ sums)) / total), float(left * rank / (count - treated.shape[0]))
    )
