"""What a result carries beside its scores: bootstrap intervals, scores per class and the confusion matrix."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse
from torch import Tensor

from icvit.targets.measures import interval_key

RESAMPLES = 1000
MIN_GROUPS = 10  # fewer say too little about their spread


def f1(hits: Any, true: Any, predicted: Any) -> Any:
    """From the counts of a class, or arrays of them."""
    return 2 * hits / (true + predicted)


def macro_f1(hits: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> float:
    """Over the classes that occur in the truth."""
    return float(f1(hits[true > 0], true[true > 0], predicted[true > 0]).mean())


def class_details(
    predictions: Tensor, truth: Tensor, classes: Sequence[str], groups: pa.ChunkedArray, seed: int
) -> dict[str, Any]:
    true, predicted = (_indicators(part, len(classes)) for part in (truth, predictions))
    counts, right = [true * predicted, true, predicted], abs(true - predicted).sum(axis=1) == 0
    terms = sparse.hstack([sparse.csr_array(np.column_stack([right, np.ones(len(right))])), *counts], format="csr")
    hits, support, named = (part.sum(axis=0) for part in counts)
    return {
        "samples": len(truth),
        **intervals(terms, groups, seed, _class_scores),
        "classes": list(classes),
        "per_class": per_class(hits, support, named, classes),
        "confusion": None if truth.ndim == 2 else (true.T @ predicted).toarray().tolist(),  # rows are true classes
    }


def _indicators(labels: Tensor, classes: int) -> sparse.csr_array:
    """(n, classes): 1 for each label of a row."""
    if labels.ndim == 2:
        return sparse.csr_array((labels > 0).numpy(), dtype=np.int64)
    return sparse.eye_array(classes, dtype=np.int64, format="csr")[labels.numpy()]


def per_class(hits: np.ndarray, true: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """From the counts of each class. Those that are not in the truth are left out."""
    return {
        name: {"precision": hit / max(named, 1), "recall": hit / support, "f1": f1(hit, support, named)}
        | {"support": support}
        for name, hit, support, named in zip(classes, hits.tolist(), true.tolist(), predicted.tolist(), strict=True)
        if support
    }


def intervals(
    terms: np.ndarray | sparse.csr_array,
    groups: pa.ChunkedArray,
    seed: int,
    score: Callable[[np.ndarray], dict[str, float]],
) -> dict[str, Any]:
    """95% percentile intervals of what `score` makes of the sum of the rows' `terms` (n, T).

    Whole groups are resampled, because the cells of a well are right or wrong together.
    """
    rows, units = terms.shape[0], groups.combine_chunks().dictionary_encode().indices.to_numpy()
    keys, count = [interval_key(name) for name in score(terms.sum(axis=0))], units.max() + 1
    if count < MIN_GROUPS:
        return dict.fromkeys([*keys, "resampled"])
    sums, rng = (sparse.csr_array((np.ones(rows), (units, np.arange(rows)))) @ terms).T, np.random.default_rng(seed)
    draws = (np.bincount(rng.integers(count, size=count), minlength=count).astype(float) for _ in range(RESAMPLES))
    ends = np.nanpercentile([list(score(sums @ drawn).values()) for drawn in draws], [2.5, 97.5], axis=0).T.tolist()
    return dict(zip(keys, ends, strict=True)) | {"resampled": "groups" if count < rows else "rows"}


def _class_scores(sums: np.ndarray) -> dict[str, float]:
    return {"accuracy": sums[0] / sums[1], "macro_f1": macro_f1(*sums[2:].reshape(3, -1))}
