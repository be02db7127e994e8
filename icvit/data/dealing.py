"""Dealing whole groups to splits or folds, so that a group's place hardly depends on the others.

The groups of a class stand in the order of a seeded hash of their names, and that line is cut at the shares. A group
that leaves or joins moves at most one other across each cut. Groups are counted and not weighed, so a row that leaves
a group moves none. A class that a part then lacks is given a group that another part can spare.
"""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from icvit.data.groups import Text, numbered
from icvit.data.shards import each_label

FREE = -1
MIXED_SHARE = 0.25  # where more groups hold several classes, all groups stand in one line
MOST_TRIED = 64  # groups of a class, when looking for one to spare


def deal(
    groups: Text,
    labels: Text,
    shares: Sequence[float],
    seed: int,
    needs: Sequence[int] = (),
    fixed: np.ndarray | None = None,
) -> np.ndarray:
    """(n,): each row's part, as a place in `shares`. Rows that are not FREE in `fixed` keep theirs, with their group.

    A class with too few groups for all parts serves them in the order of `needs`. Without, no part comes first.
    """
    group_of, names = numbered(groups)
    rows, row_labels = each_label(labels)
    class_of, classes = numbered(row_labels)
    pairs, sizes = np.unique(group_of[rows] * max(len(classes), 1) + class_of, return_counts=True)
    members, held = np.divmod(pairs, max(len(classes), 1))  # each group with each class that it holds
    ranks = _hashes(names.to_pylist(), seed)
    lines = _lines(members, held, sizes, len(names))
    parts = _cut(lines, ranks, shares, _hashes(["", *classes.to_pylist()], seed) / 2.0**64)
    free = np.ones(len(names), bool)
    if fixed is not None:
        parts[group_of[fixed != FREE]], free[group_of[fixed != FREE]] = fixed[fixed != FREE], False
    if not len(classes):  # the parts should still not be empty
        members, held = np.arange(len(names)), np.zeros(len(names), np.int64)
    _Coverage(members, held, ranks, parts, free, len(shares)).complete(needs)
    return parts[group_of]


def _hashes(names: Iterable[str], seed: int) -> np.ndarray:
    digests = (hashlib.blake2b(f"{seed} {name}".encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(b"".join(digests), "<u8")


def _lines(members: np.ndarray, held: np.ndarray, sizes: np.ndarray, groups: int) -> np.ndarray:
    """(groups,): 1 + a group's commonest class, or 0 for the line of those without one."""
    lines, order = np.zeros(groups, np.int64), np.lexsort((-sizes, members))
    labelled, first, counts = np.unique(members[order], return_index=True, return_counts=True)
    if (counts > 1).sum() <= MIXED_SHARE * groups:
        lines[labelled] = 1 + held[order[first]]
    return lines


def _cut(lines: np.ndarray, ranks: np.ndarray, shares: Sequence[float], offsets: np.ndarray) -> np.ndarray:
    """Each line rounds its cuts by its own offset in [0, 1), so that many short lines still add up to the shares."""
    order, lengths = np.lexsort((ranks, lines)), np.bincount(lines)
    places = np.empty(len(lines))
    places[order] = np.arange(len(lines)) - (lengths.cumsum() - lengths)[lines[order]]
    return np.searchsorted(np.cumsum(shares)[:-1] / sum(shares), (places + offsets[lines]) / lengths[lines], "right")


class _Coverage:
    """How many groups of each class lie in each part. It moves groups by changing `parts` in place."""

    def __init__(
        self, members: np.ndarray, held: np.ndarray, ranks: np.ndarray, parts: np.ndarray, free: np.ndarray, count: int
    ) -> None:
        self.parts, self.free, self.held = parts, free, held
        self.group_starts = np.searchsorted(members, np.arange(len(parts) + 1))
        self.by_class = members[np.lexsort((ranks[members], held))]
        self.sizes = np.bincount(held)
        self.class_starts = self.sizes.cumsum() - self.sizes
        self.counts = np.zeros((len(self.sizes), count), np.int64)
        np.add.at(self.counts, (held, parts[members]), 1)

    def complete(self, needs: Sequence[int]) -> None:
        every = list(range(self.counts.shape[1]))
        for done, part in enumerate(needs or every):
            kept = list(needs[: done + 1]) or every
            lacking = np.flatnonzero((self.counts[:, part] == 0) & (self.sizes > (done if needs else 1)))
            for label in lacking[np.argsort(self.sizes[lacking], kind="stable")]:  # the rarest has the least choice
                _ = self._give(label, part, every, 0) or self._give(label, part, kept, 1)

    def _give(self, label: int, part: int, kept: list[int], depth: int) -> bool:
        """Move a group of this class to `part`, such that no class loses its last group in a `kept` part.

        With a `depth`, a class may lose it if it can be given another.
        """
        if self.counts[label, part]:
            return True
        groups = self.by_class[self.class_starts[label] :][: self.sizes[label]]
        for group in groups[self.free[groups]][:MOST_TRIED]:
            source, classes = self.parts[group], self._classes(group)
            losers = classes[self.counts[classes, source] == 1] if source in kept else classes[:0]
            if len(losers) > depth:
                continue
            self._move(group, part)
            self.free[group] = False
            made_up = all(self._give(loser, source, kept, depth - 1) for loser in losers)
            self.free[group] = True
            if made_up:
                return True
            self._move(group, source)
        return False

    def _classes(self, group: int) -> np.ndarray:
        return self.held[self.group_starts[group] : self.group_starts[group + 1]]

    def _move(self, group: int, part: int) -> None:
        self.counts[self._classes(group), self.parts[group]] -= 1
        self.counts[self._classes(group), part] += 1
        self.parts[group] = part
