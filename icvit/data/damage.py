"""Training past damaged samples: each is named, counted and replaced, up to a limit."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from icvit.console import stderr
from icvit.data.loader import TrainingSamples
from icvit.data.shards import UNLABELLED, DamagedSampleError, Source
from icvit.errors import require
from icvit.files import write_text

Batch = TypeVar("Batch")


@dataclass
class DamageLog:
    """A file for each damaged sample, so that every worker of every process, and every restart, counts it once."""

    folder: Path
    limit: int

    def add(self, error: DamagedSampleError) -> None:
        entry = self.folder / f"{hashlib.sha256(error.sample.encode()).hexdigest()[:16]}.txt"
        if not entry.exists():
            write_text(entry, f"{error}\n")
            stderr.print(f"Warning: {error}")
        count = len(list(self.folder.glob("*.txt")))
        require(
            count <= self.limit,
            f"More than max_damaged={self.limit} samples are damaged; {self.folder} lists {count}. The latest: {error}",
        )


@dataclass
class ReplacingDamaged(Generic[Batch]):
    """`make(step)`, with other samples of the same source in the place of damaged ones."""

    make: Callable[[int], Batch]
    samples: TrainingSamples  # the ones that `make` reads
    log: DamageLog

    def __call__(self, step: int) -> Batch:
        self.samples.damaged.clear()  # or a batch would depend on which ones this worker made before
        while True:
            try:
                return self.make(step)
            except DamagedSampleError as error:
                self.log.add(error)


class ZeroFilledSource(Source):
    """A source for validating during a run. Its rows are fixed, so a damaged one is read as an empty image."""

    def __init__(self, source: Source, log: DamageLog) -> None:
        vars(self).update(vars(source))
        self.log = log

    def read_valid(self, shard: int, slot: int, channels: Sequence[int]) -> np.ndarray:
        try:
            return super().read_valid(shard, slot, channels)
        except DamagedSampleError as error:
            self.log.add(error)
            return np.full((len(channels), *self.shape(shard, slot)), np.nan, np.float32)

    def read_target(self, shard: int, slot: int) -> np.ndarray:
        try:
            return super().read_target(shard, slot)
        except DamagedSampleError as error:
            self.log.add(error)
            return np.full(self.shape(shard, slot), UNLABELLED, np.int64)
