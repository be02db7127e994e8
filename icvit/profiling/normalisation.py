"""Plates are made comparable: robust z-scores against each plate's controls, then whitening on controls.

Whatever a step is fitted on comes out smaller and more regular than all other wells, which then share the error of
the fit and look alike. So a control that is scored against must play no other part in a fit than the treatments do.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg

from icvit.profiling.layout import Layout, members

MAD_TO_STD = 1.4826
LEAST_FOR_SPREAD = 8  # profiles. The MAD of fewer is often near 0, and that feature then drowns all others
LEAST_TO_SPARE = 8  # control wells on a plate, for half of them to be set aside
RESOLUTION = 1e-6  # a spread below this share of a feature's size is the rounding of float32


class Normalised(NamedTuple):
    values: np.ndarray  # (profiles, kept features)
    kept: np.ndarray  # (features,) bool
    shrinkage: float | None  # None if they are not whitened


def spare_controls(layout: Layout, controls: np.ndarray, seed: int) -> np.ndarray:
    """(profiles,) bool: a random half of the control wells on each plate that has enough."""
    rng, spare = np.random.default_rng(seed), np.zeros(len(controls), bool)
    for rows in members(layout.plates):
        wells = np.unique(layout.wells[rows[controls[rows]]])
        if len(wells) >= LEAST_TO_SPARE:
            spare[rows] = controls[rows] & np.isin(layout.wells[rows], rng.permutation(wells)[: len(wells) // 2])
    return spare


def normalise(profiles: np.ndarray, plates: np.ndarray, reference: np.ndarray, whiten_on: np.ndarray) -> Normalised:
    """`reference` marks the rows that centre and scale their plate. Features with gaps or no spread are dropped."""
    values, kept = robust_z(profiles, plates, reference)
    if not (whiten_on.any() and kept.any()):
        return Normalised(values, kept, None)
    whiten, shrinkage = fit_whitening(values[whiten_on], plates[whiten_on])
    return Normalised(whiten(values), kept, shrinkage)


def robust_z(profiles: np.ndarray, plates: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the reference is too small to have a spread, that of the whole plate is taken, or else of all plates."""
    values, kept = np.empty_like(profiles), np.isfinite(profiles).all(axis=0)
    each_plate, pooled = members(plates), None
    for rows in each_plate:
        own = profiles[rows[reference[rows]]]
        if len(own) >= LEAST_FOR_SPREAD:
            spread = _spread([own])
        elif len(rows) >= LEAST_FOR_SPREAD:
            spread = _spread([profiles[rows]])
        else:
            spread = pooled = _spread([profiles[rows] for rows in each_plate]) if pooled is None else pooled
        centre = np.median(own, axis=0)
        kept &= spread > RESOLUTION * np.abs(profiles[rows]).mean(axis=0)
        values[rows] = (profiles[rows] - centre) / np.where(kept, spread, 1)
    return (values if kept.all() else values[:, kept]), kept


def _spread(parts: list[np.ndarray]) -> np.ndarray:
    """The scaled MAD of (rows, features) arrays, each about its own median."""
    return MAD_TO_STD * np.median(np.concatenate([np.abs(part - np.median(part, axis=0)) for part in parts]), axis=0)


def fit_whitening(controls: np.ndarray, plates: np.ndarray) -> tuple[Callable[[np.ndarray], np.ndarray], float]:
    """ZCA by the covariance within plates, shrunk towards the identity by the OAS rule, as scikit-learn states it.

    The less the controls can tell, the nearer the shrinkage is to 1, which changes nothing. A thin SVD spares the
    features x features matrix.
    """
    contrasts = np.concatenate([linalg.helmert(len(rows)) @ controls[rows] for rows in members(plates)])
    count, width = contrasts.shape  # independent, and with mean 0
    _, singular, axes = linalg.svd(contrasts, full_matrices=False)
    variances = singular**2 / (np.sum(singular**2) / width or 1)  # with a mean of 1 over all `width` axes
    power = np.sum(variances**2) / width**2
    excess = (count + 1) * (power - 1 / width)
    shrinkage = min(float((power + 1) / excess), 1.0) if excess > 0 else 1.0
    rest = shrinkage**-0.5  # the gain along axes that the controls do not span
    gains = ((1 - shrinkage) * variances + shrinkage) ** -0.5 - rest
    return lambda values: rest * values + (values @ axes.T * gains) @ axes, shrinkage
