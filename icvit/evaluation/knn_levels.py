"""Whether k-NN compares brightness. It is the measurement in some sets, and a field's gain in others.

A probe chooses on validation rows. k-NN needs none: each half of the train groups votes on the other.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icvit.data.groups import numbered
from icvit.evaluation.config import KnnConfig
from icvit.evaluation.knn import vote
from icvit.evaluation.partitions import Problem
from icvit.inference.features import FeatureSource

MAX_ROWS = 2000


def knn_columns(
    features: FeatureSource, found: Tensor, problem: Problem, train: np.ndarray, config: KnnConfig
) -> slice:
    """The columns to compare of `found` (n, ..., F): all, or all but the levels where those clearly mislead."""
    asked = features.asked
    if not features.has_levels(asked) or asked.levels is not None:
        return slice(None)
    tokens = slice(found.shape[-1] - found.shape[-1] // len(features.parts(asked)))
    rows = np.random.default_rng(0).permutation(train)[:MAX_ROWS]
    _, first, groups = np.unique(numbered(problem.rows["group"].take(rows))[0], return_index=True, return_inverse=True)
    if len(first) < 2:
        return slice(None)
    by_class = numbered(problem.rows["label"].take(rows[first]))[0].argsort(kind="stable")
    halves = torch.from_numpy(by_class.argsort()[groups] % 2)  # a class's groups alternate
    some = found[rows].mean(dim=1) if found.ndim == 3 and asked.channels == "mean" else found[rows]
    with_levels, without = (_right(part, problem.labels[rows], halves, config) for part in (some, some[..., tokens]))
    gains = without - with_levels
    return tokens if gains.sum() > gains.norm() else slice(None)  # by more than its standard error


def _right(features: Tensor, labels: Tensor, halves: Tensor, config: KnnConfig) -> Tensor:
    """(n,): whether each row's neighbours in the other half get its label, or what share of its labels."""
    unit = F.normalize(features.flatten(1), dim=1)
    cosines = (unit @ unit.T).masked_fill_(halves[:, None] == halves, -1e3)
    nearest, neighbours = cosines.topk(min(config.k, len(unit)))
    votes = vote(nearest, labels[neighbours], config.temperature)
    return (votes == labels).float() if labels.ndim == 1 else ((votes > 0) == (labels > 0)).float().mean(dim=1)
