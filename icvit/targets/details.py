"""What a result carries beside its scores: bootstrap intervals, scores per class and the confusion matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse
from torch import Tensor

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
    return {
        "samples": len(truth),
        **_intervals(true, predicted, groups, seed),
        "classes": list(classes),
        "per_class": _per_class(true, predicted, classes),
        "confusion": None if truth.ndim == 2 else (true.T @ predicted).toarray().tolist(),  # rows are true classes
    }


def _indicators(labels: Tensor, classes: int) -> sparse.csr_array:
    """(n, classes): 1 for each label of a row."""
    if labels.ndim == 2:
        return sparse.csr_array((labels > 0).numpy(), dtype=np.int64)
    return sparse.eye_array(classes, dtype=np.int64, format="csr")[labels.numpy()]


def _per_class(true: sparse.csr_array, predicted: sparse.csr_array, classes: Sequence[str]) -> dict[str, Any]:
    counts = (part.sum(axis=0).tolist() for part in (true * predicted, true, predicted))
    return {
        name: {"precision": hits / max(named, 1), "recall": hits / support, "f1": f1(hits, support, named)}
        | {"support": support}
        for name, hits, support, named in zip(classes, *counts, strict=True)
        if support
    }


def _intervals(
    true: sparse.csr_array, predicted: sparse.csr_array, groups: pa.ChunkedArray, seed: int
) -> dict[str, Any]:
    """95% percentile intervals. Whole groups are resampled, because the cells of a well are right or wrong together."""
    rows = true.shape[0]
    units = groups.combine_chunks().dictionary_encode().indices.to_numpy()
    by_group = units.max() + 1 < rows
    if units.max() + 1 < MIN_GROUPS:
        return dict.fromkeys(("interval", "macro_f1_interval", "resampled"))
    members = sparse.csr_array((np.ones(rows), (units, np.arange(rows))))
    right, sizes = members @ (abs(true - predicted).sum(axis=1) == 0), members.sum(axis=1)
    hits, support, named = ((members @ part).T for part in (true * predicted, true, predicted))
    rng, count, scores = np.random.default_rng(seed), len(sizes), []
    for _ in range(RESAMPLES):
        drawn = np.bincount(rng.integers(count, size=count), minlength=count).astype(float)
        scores.append((right @ drawn / (sizes @ drawn), macro_f1(hits @ drawn, support @ drawn, named @ drawn)))
    accuracies, f1s = np.percentile(scores, [2.5, 97.5], axis=0).T.tolist()
    return {"interval": accuracies, "macro_f1_interval": f1s, "resampled": "groups" if by_group else "rows"}
