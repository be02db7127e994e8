"""Each row's nearest rows by cosine similarity, exactly, and apart from those of its own field."""

from typing import NamedTuple

import numpy as np

from icvit.console import progress

QUERIES_AT_A_TIME = 256
BLOCK = 32  # keys of which only the best is looked at first


class Neighbours(NamedTuple):
    rows: np.ndarray  # (n, k), nearest first; -1 where there are fewer
    similarities: np.ndarray  # (n, k)


def unit_length(points: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    return points / np.where(lengths > 0, lengths, 1)


def nearest_rows(points: np.ndarray, fields: np.ndarray, k: int) -> tuple[Neighbours, Neighbours]:
    """Among the rows of other `fields`, and among all other rows."""
    order = np.argsort(fields, kind="stable")  # a field is then a short run of columns
    points, fields, count = unit_length(points[order]), fields[order], len(points)
    buffer = np.full((QUERIES_AT_A_TIME, max(-(-count // BLOCK), k) * BLOCK), -np.inf, np.float32)
    apart, anywhere = (Neighbours(np.empty((count, k), np.int32), np.empty((count, k), np.float32)) for _ in range(2))
    with progress("Finding neighbours", count) as advance:
        for start in range(0, count, QUERIES_AT_A_TIME):
            own = np.arange(start, min(start + QUERIES_AT_A_TIME, count))
            similar = buffer[: len(own)]
            np.matmul(points[own], points.T, out=similar[:, :count])
            similar[np.arange(len(own)), own] = -np.inf
            low, high = np.searchsorted(fields, [fields[own[0]], fields[own[-1]] + 1])
            same = fields[own, None] == fields[low:high]
            within = np.where(same, similar[:, low:high], -np.inf)
            similar[:, low:high][same] = -np.inf
            others = _best_by_blocks(similar, k)
            columns = np.concatenate([others.rows, np.broadcast_to(np.arange(low, high), within.shape)], axis=1)
            both = _best(np.concatenate([others.similarities, within], axis=1), columns, k)
            for whole, part in ((apart, others), (anywhere, both)):
                whole.rows[order[own]] = np.where(part.similarities > -np.inf, order.take(part.rows, mode="clip"), -1)
                whole.similarities[order[own]] = part.similarities.clip(-1, 1)
            advance(len(own))
    return apart, anywhere


def _best_by_blocks(similar: np.ndarray, k: int) -> Neighbours:
    """The k best of a row lie in its k best blocks, and a maximum is many times faster than a partition."""
    blocks = similar.shape[1] // BLOCK
    best = np.argpartition(similar.reshape(-1, BLOCK, blocks).max(axis=1), -k, axis=1)[:, -k:]
    columns = (best[:, :, None] + blocks * np.arange(BLOCK)).reshape(len(similar), -1)
    return _best(np.take_along_axis(similar, columns, 1), columns, k)


def _best(values: np.ndarray, columns: np.ndarray, k: int) -> Neighbours:
    best = np.argpartition(values, -k, axis=1)[:, -k:]
    best = np.take_along_axis(best, np.argsort(-np.take_along_axis(values, best, 1), axis=1), 1)
    return Neighbours(np.take_along_axis(columns, best, 1), np.take_along_axis(values, best, 1))
