"""Whether encoders that were scored on the same rows differ by more than noise."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse
from torch import Tensor

from icvit.data.groups import numbered
from icvit.packing.entries import digest

Result = dict[str, Any]

JACKKNIFE = "jackknife"  # a result's key, until `compare` takes it out
LEVEL = 0.95
MIN_GROUPS = 5


class Jackknife(NamedTuple):
    """A score without each group in turn. Two such, of the same rows, give the error of the scores' difference."""

    measure: str
    rows: str  # a digest of the rows that were scored
    without_each: np.ndarray
    least_variance: float = 0.0


def accuracy_jackknife(predictions: Tensor, truth: Tensor, rows: pa.Table) -> Jackknife:
    right = (predictions == truth if truth.ndim == 1 else ((predictions > 0) == truth).all(dim=1)).numpy()
    groups = numbered(rows["group"])[0]
    without_each = (right.sum() - np.bincount(groups, right)) / (len(right) - np.bincount(groups)).clip(min=1)
    # As if each encoder had one more row right where the other is wrong, so that a few such rows prove nothing.
    return Jackknife("accuracy", digest(rows["row"].to_pylist()), without_each, 2 / len(right) ** 2)


def summed_jackknife(
    measure: str, terms: Any, score: Callable[[np.ndarray], dict[str, float]], rows: pa.Table
) -> Jackknife:
    """For a measure that `score` makes of the sum of the rows' `terms` (n, T)."""
    groups = numbered(rows["group"])[0]
    sums = sparse.csr_array((np.ones(len(rows)), (groups, np.arange(len(rows))))) @ terms
    sums = sums.toarray() if sparse.issparse(sums) else sums
    rests = sums.sum(axis=0) - sums if len(sums) > 1 else sums  # a lone group gives no interval anyway
    return Jackknife(measure, digest(rows["row"].to_pylist()), np.array([score(rest)[measure] for rest in rests]))


def compare(results: Sequence[Result]) -> None:
    """Give each result that has rivals its `difference` from the best of them."""
    rivals = defaultdict(list)
    for result in results:
        if jackknife := result.pop(JACKKNIFE, None):
            key = result["source"], result.get("label"), jackknife.measure, jackknife.rows
            rivals[key].append((result, jackknife))
    for entries in (entries for entries in rivals.values() if len(entries) > 1):
        best, its = max(entries, key=lambda entry: entry[0][entry[1].measure])
        factor = _critical_value(len(entries), len(its.without_each))
        for result, own in entries:
            value = result[own.measure] - best[own.measure]
            margin = None if result is best or factor is None else factor * _standard_error(own, its)
            result["difference"] = {
                "best": best["weights"],
                "measure": own.measure,
                "value": value,
                "interval": None if margin is None else [value - margin, value + margin],
                "verdict": "best" if result is best else _verdict(value, margin),
            }


def _standard_error(one: Jackknife, other: Jackknife) -> float:
    differences = one.without_each - other.without_each
    return float(np.sqrt((len(differences) - 1) * differences.var() + one.least_variance))


def _critical_value(encoders: int, groups: int) -> float | None:
    """Tukey's, which covers all pairs at once: the best was picked by these very scores. For two it is Student's t."""
    from scipy.stats import studentized_range  # slow to import

    return float(studentized_range.ppf(LEVEL, encoders, groups - 1) / 2**0.5) if groups >= MIN_GROUPS else None


def _verdict(value: float, margin: float | None) -> str:
    return "too few groups" if margin is None else "worse" if value + margin < 0 else "within noise"
