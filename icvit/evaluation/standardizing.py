"""Columns of features brought to one scale, by the statistics of the train rows."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

ROWS_AT_A_TIME = 1024


def moments(features: Tensor, rows: np.ndarray) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation over `rows`, without copying them all."""
    batches = torch.from_numpy(rows).split(ROWS_AT_A_TIME)
    mean = torch.stack([features[batch].sum(dim=0) for batch in batches]).sum(dim=0) / len(rows)
    squares = torch.stack([(features[batch] - mean).square().sum(dim=0) for batch in batches]).sum(dim=0)
    std = (squares / len(rows)).sqrt()
    return mean, std.where(std > 1e-5 * mean.abs(), torch.inf)  # a constant column is left out


def for_cosines(features: Tensor, train: np.ndarray) -> Tensor:
    """(n, ..., F) -> (n, ..., F + 1): z-scores, and a constant of their usual length.

    Without the constant, a cosine would lose how far a row lies from the mean. Of one column it would keep the sign.
    """
    mean, std = moments(features, train)
    length = math.sqrt(max(1, std.isfinite().sum(dim=-1).max().item()))
    return F.pad((features - mean).div_(std), (0, 1), value=length)
