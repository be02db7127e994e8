"""Exact nearest neighbours, at the speed of bfloat16 where the processor multiplies it natively.

A product of rounded features screens the keys. Its error has a known bound, so the nearest key is among those that
come within twice that bound of the best. These few are then compared in full precision.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icvit import hardware
from icvit.evaluation.config import Metric

QUERIES_AT_A_TIME = 512
BLOCK = 32  # keys whose best score is looked at first
MAX_CANDIDATES = 128  # a query, on average. Beyond it, screening costs more than it saves
ROUNDING = 2**-8  # the relative error of bfloat16
SUMMING = 2**-13  # a generous one for sums in float32, and for the bias in two parts


class NearestRows:
    def __init__(self, features: Tensor, metric: Metric, screen: bool | None = None) -> None:
        """Searches among the rows of `features` (n, F). `screen` is by default whether the processor gains by it."""
        points = F.normalize(features, dim=1) if metric == "cosine" else features.clone()
        # Between unit vectors the nearest has the greatest cosine. A zero vector is put as far as one at right angles.
        self.handicap = ((points.norm(dim=1) == 0) & (metric == "cosine")).float()
        self.points = points.sub_(points.mean(dim=0))  # moves no distance, and makes rounding errors far smaller
        self.norms = self.points.norm(dim=1)
        self.bias = -(self.norms.square() + self.handicap) / 2  # the nearest key has the greatest q.k + bias
        self.screen = hardware.pick_precision("auto", features.device) == "bf16" if screen is None else screen
        if self.screen:
            self.rounded, self.residuals = self._round()
            # Every search reuses these two. Fresh ones of ever new sizes would leave the heap full of holes.
            self.key_buffer = self.rounded.new_empty(len(features) + BLOCK, self.rounded.shape[1])
            self.score_buffer = self.rounded.new_empty(len(self.key_buffer) * QUERIES_AT_A_TIME)

    def search(self, keys: np.ndarray, queries: np.ndarray) -> Tensor:
        """For each of the rows `queries`, the nearest of the rows `keys`. A tie goes to the earlier key."""
        rows = torch.from_numpy(np.pad(keys, (0, -len(keys) % BLOCK), mode="edge"))
        rounded = torch.index_select(self.rounded, 0, rows, out=self.key_buffer[: len(rows)]) if self.screen else None
        exact, found = None, []
        for chunk in torch.from_numpy(queries).split(QUERIES_AT_A_TIME):
            pairs = None if rounded is None else self._candidates(rounded, rows, chunk)
            if pairs is None:
                rounded, exact = None, self.points[rows] if exact is None else exact
                found.append(torch.addmm(self.bias[rows], self.points[chunk], exact.T).argmax(dim=1))
            else:
                found.append(self._closest(rows, chunk, *pairs))
        return rows[torch.cat(found)]

    def _round(self) -> tuple[Tensor, Tensor]:
        """Each row in bfloat16, then its bias as the sum of two numbers; and the length of what rounding took off."""
        count, width = self.points.shape
        rounded = torch.zeros(count, width + 2 + -(width + 2) % 8, dtype=torch.bfloat16)
        rounded[:, :width], rounded[:, width] = self.points, self.bias
        rounded[:, width + 1] = self.bias - rounded[:, width]
        parts = zip(self.points.split(4096), rounded[:, :width].split(4096), strict=True)
        return rounded, torch.cat([(exact - near).norm(dim=1) for exact, near in parts])

    def _candidates(self, rounded: Tensor, keys: Tensor, queries: Tensor) -> tuple[Tensor, Tensor] | None:
        """The places of the keys and queries that might be nearest pairs, or None if they are too many."""
        asking = self.rounded[queries]
        asking[:, self.points.shape[1] :] = 1
        scores = self.score_buffer[: len(keys) * len(queries)].view(len(keys), -1)
        scores = torch.mm(rounded, asking.T, out=scores).view(-1, BLOCK, len(queries))
        block_best = scores.amax(dim=1).float()
        best, longest, norms = block_best.amax(dim=0), self.norms[keys].max(), self.norms[queries]
        error = self.residuals[queries] * longest + norms * self.residuals[keys].max()
        error += SUMMING * (norms * longest - self.bias[keys].min())
        floor = best - 2.1 * (error + ROUNDING * best.abs())
        blocks, askers = (block_best >= floor).nonzero(as_tuple=True)
        if len(blocks) > MAX_CANDIDATES * len(queries):
            return None
        pairs, places = (scores[blocks, :, askers] >= floor[askers, None]).nonzero(as_tuple=True)
        return None if len(pairs) > MAX_CANDIDATES * len(queries) else (blocks[pairs] * BLOCK + places, askers[pairs])

    def _closest(self, keys: Tensor, queries: Tensor, places: Tensor, askers: Tensor) -> Tensor:
        """Each query's nearest candidate, as a place among the keys."""
        differences = self.points.index_select(0, keys[places]).sub_(self.points.index_select(0, queries[askers]))
        distances = differences.square_().sum(dim=1) + self.handicap[keys[places]]
        least = distances.new_full((len(queries),), torch.inf).scatter_reduce_(0, askers, distances, "amin")
        wins = distances == least[askers]
        return torch.full_like(queries, len(keys)).scatter_reduce_(0, askers[wins], places[wins], "amin")
