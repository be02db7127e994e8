"""Which sample a run sees at position p: a function of the seed and p alone, so that resuming needs no state."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from icvit.data.shards import Source
from icvit.errors import UserError, require, suggest

WINDOW_SHARDS = 4  # samples are shuffled within this many shards at a time, which keeps reads local


class Stream(IntEnum):
    """What random numbers are drawn for. Each purpose has its own, so that none shifts another."""

    SHARDS = 0
    WINDOW = 1
    SUB_BATCH = 2
    STEP = 3
    HOLDOUT = 4
    SUBSTITUTE = 5


def generator(seed: int, stream: Stream, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *place)))


class SampleAddress(NamedTuple):
    source: int
    shard: int
    slot: int


def source_shares(sources: Sequence[Source], weights: Mapping[str, float], sizes: Sequence[int] = ()) -> np.ndarray:
    """Each source's share of a run: by the size of its train split or by `sizes`, unless the user gave weights."""
    names = [source.name for source in sources]
    for source in sources:
        require(source.count("train"), f"{source.name} has no rows in the train split. Leave it out, or mark some.")
    for name, weight in weights.items():
        if name not in names:
            raise UserError(f"data.weights names '{name}', which is not a source. {suggest(name, names)}")
        require(weight > 0, f"data.weights.{name} must be above 0. To leave a source out, drop its --data.")
    missing = [name for name in names if name not in weights]
    require(not (weights and missing), f"data.weights must name every source or none. Add {', '.join(missing)}.")
    amounts = np.array([weights[name] for name in names] if weights else sizes or [s.count("train") for s in sources])
    return amounts / amounts.sum()


class SampleOrder:
    """An endless mix of the sources' train splits. Each source is seen whole before any of it repeats."""

    def __init__(
        self, sources: Sequence[Source], shares: np.ndarray, seed: int, rows: Sequence[pa.Table] | None = None
    ) -> None:
        """`rows`, from each source's table, narrows the train split down."""
        self.shares = shares
        self.passes = [_Passes(source, n, seed, rows[n] if rows else None) for n, source in enumerate(sources)]

    def between(self, start: int, stop: int) -> list[SampleAddress]:
        """The samples at positions start to stop - 1.

        Draw k of a source is due at time (k + 1/2) / share, and draws are made in order of time. So every stretch
        of a run has the stated shares, and position p is within len(sources) / 2 of time p.
        """
        margin = len(self.shares)
        first = np.ceil(np.maximum(start - margin, 0) * self.shares - 0.5).astype(np.int64)
        last = np.ceil((stop + margin) * self.shares - 0.5).astype(np.int64)
        sources = np.repeat(np.arange(margin), last - first)
        draws = np.concatenate([np.arange(low, high) for low, high in zip(first, last, strict=True)])
        due = np.argsort((draws + 0.5) / self.shares[sources], kind="stable")[start - first.sum() :][: stop - start]
        return [self.passes[source].draw(k) for source, k in zip(sources[due], draws[due].tolist(), strict=True)]

    def any_of(self, source: int, rng: np.random.Generator) -> SampleAddress:
        return self.passes[source].draw(int(rng.integers(self.passes[source].length)))


class _Passes:
    """One source's samples, pass after pass: shards shuffled, then samples shuffled within a window of shards."""

    def __init__(self, source: Source, number: int, seed: int, rows: pa.Table | None) -> None:
        self.number, self.seed = number, seed
        self.counts = np.array([shard.samples * (shard.split == "train") for shard in source.manifest.shards])
        self.allowed: list[np.ndarray] | None = None  # each shard's slots, if not all
        if rows is not None:
            rows = rows.sort_by([("shard", "ascending"), ("slot", "ascending")])
            self.counts = np.bincount(rows["shard"].to_numpy(), minlength=len(self.counts))
            self.allowed = np.split(rows["slot"].to_numpy(), self.counts.cumsum()[:-1])
        self.length = int(self.counts.sum())
        self.window = range(0)  # the draws that `shards` and `slots` cover

    def draw(self, k: int) -> SampleAddress:
        if k not in self.window:
            self._open_window(k)
        place = k - self.window.start
        return SampleAddress(self.number, int(self.shards[place]), int(self.slots[place]))

    def _open_window(self, k: int) -> None:
        visit, place = divmod(k, self.length)
        order = generator(self.seed, Stream.SHARDS, self.number, visit).permutation(np.flatnonzero(self.counts))
        window = int(np.searchsorted(self.counts[order].cumsum(), place, side="right")) // WINDOW_SHARDS
        shards = order[window * WINDOW_SHARDS :][:WINDOW_SHARDS]
        counts = self.counts[shards]
        shuffle = generator(self.seed, Stream.WINDOW, self.number, visit, window).permutation(counts.sum())
        self.shards = np.repeat(shards, counts)[shuffle]
        slots = [self.allowed[shard] if self.allowed else np.arange(self.counts[shard]) for shard in shards]
        self.slots = np.concatenate(slots)[shuffle]
        start = visit * self.length + int(self.counts[order[: window * WINDOW_SHARDS]].sum())
        self.window = range(start, start + len(shuffle))
