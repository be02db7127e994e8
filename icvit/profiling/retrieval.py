"""Mean average precision of a treatment's replicates, and its permutation test.

If a treatment does nothing, any other wells of the same plates could as well have been its replicates. The test deals
its label anew among whole wells, within each plate, and scores each such arrangement as it did the real one.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from icvit.profiling.layout import members
from icvit.profiling.neighbours import unit_length

MAX_POOL = 20_000  # profiles, whose ranks take 0.8 GB
NO_RANK = np.iinfo(np.uint16).max
FIRST_DRAWS, SETTLED_P = 999, 0.1  # a p above this after so many draws is not worth making more exact
MOST_PAIRS = 10**9  # of replicates, over all draws: a treatment with hundreds of wells gets fewer draws
VALUES_AT_A_TIME = 2**22
TIE = 1e-12

Stratum = tuple[np.ndarray, int]  # a plate's wells, and how many of them the treatment has


class Score(NamedTuple):
    map: float
    chance: float  # the mean over arrangements
    p: float
    smallest_p: float  # what the best arrangement would get


class Pool:
    """Profiles that rank one another by cosine similarity. No rank depends on which of them are replicates."""

    def __init__(self, features: np.ndarray, wells: np.ndarray, apart: np.ndarray) -> None:
        """`wells` numbers the rows' wells from 0. Rows that are equal in `apart` do not see each other."""
        count, points = len(features), unit_length(features)
        self.ranks = np.full((count + 1, count + 1), NO_RANK, np.uint16)  # the last row and column are padding
        for rows in np.array_split(np.arange(count), -(-count * count // VALUES_AT_A_TIME)):
            hidden = apart[rows, None] == apart
            distances = np.where(hidden, np.inf, -np.round(points[rows] @ points.T / TIE))
            self.ranks[rows, :count] = np.where(hidden, NO_RANK, rankdata(distances, "max", axis=1))
        each_well = members(wells)
        self.fields = np.full((len(each_well), max(map(len, each_well))), count)
        for fields, rows in zip(self.fields, each_well, strict=True):
            fields[: len(rows)] = rows

    def scores(self, arrangements: np.ndarray) -> np.ndarray:
        """(A, k) wells that are taken as replicates -> (A,) their mean average precision."""
        size = arrangements.shape[1] * self.fields.shape[1]
        parts = np.array_split(
            arrangements, min(-(-len(arrangements) * size**2 // VALUES_AT_A_TIME), len(arrangements))
        )
        return np.concatenate([self._scores(self.fields[part].reshape(len(part), size)) for part in parts])

    def _scores(self, rows: np.ndarray) -> np.ndarray:
        ranks = np.sort(self.ranks[rows[:, :, None], rows[:, None, :]])  # (A, query, replicate)
        seen, size = ranks != NO_RANK, rows.shape[1]
        found = np.broadcast_to(np.arange(1, size + 1, dtype=np.uint16), ranks.shape)
        if (tied := (ranks[..., :-1] == ranks[..., 1:]) & seen[..., 1:]).any():  # these are found together
            found = found.copy()
            found[..., :-1][tied] = size
            found = np.minimum.accumulate(found[..., ::-1], axis=-1)[..., ::-1]
        replicates = np.einsum("aqr->aq", seen, dtype=np.int32)
        precisions = np.einsum("aqr,aqr->aq", found / ranks, seen) / np.maximum(replicates, 1)
        return precisions.sum(axis=1) / np.maximum(np.count_nonzero(replicates, axis=1), 1)


def count_arrangements(strata: Sequence[Stratum]) -> int:
    return math.prod(math.comb(len(wells), taken) for wells, taken in strata)


def permutation_test(
    pool: Pool, replicates: np.ndarray, strata: Sequence[Stratum], draws: int, rng: np.random.Generator
) -> Score:
    """Exact where there are at most `draws` arrangements. One that ties with the real one counts against it."""
    observed, possible = float(pool.scores(replicates[None])[0]), count_arrangements(strata)
    draws = max(min(draws, MOST_PAIRS // (len(replicates) * pool.fields.shape[1]) ** 2), FIRST_DRAWS)
    for count in sorted({FIRST_DRAWS, draws}):
        exact = possible <= count
        null = pool.scores(_every(strata)) if exact else np.append(pool.scores(_some(strata, count, rng)), observed)
        p = float(np.mean(null >= observed - TIE))
        if exact or p >= SETTLED_P:
            break
    if exact:
        return Score(observed, float(null.mean()), p, float(np.mean(null >= null.max() - TIE)))
    floor = 1 / min(possible, draws + 1)
    return Score(observed, float(null.mean()), max(p, floor), max(float(np.mean(null >= 1 - TIE)), floor))


def _every(strata: Sequence[Stratum]) -> np.ndarray:
    choices = [np.array(list(itertools.combinations(wells, taken))) for wells, taken in strata]
    numbers, parts = np.arange(count_arrangements(strata)), []
    for choice in choices:
        numbers, own = np.divmod(numbers, len(choice))
        parts.append(choice[own])
    return np.concatenate(parts, axis=1)


def _some(strata: Sequence[Stratum], count: int, rng: np.random.Generator) -> np.ndarray:
    """By Floyd's way to draw a subset, whose cost does not grow with the plate."""
    parts = []
    for wells, taken in strata:
        chosen = np.empty((count, taken), np.int64)
        for place, last in enumerate(range(len(wells) - taken, len(wells))):
            drawn = rng.integers(last + 1, size=count)
            chosen[:, place] = np.where((chosen[:, :place] == drawn[:, None]).any(axis=1), last, drawn)
        parts.append(wells[chosen])
    return np.concatenate(parts, axis=1)
