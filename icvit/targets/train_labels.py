"""The truth of a source's training rows, looked up by where a sample is stored."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from icvit.data.order import SampleAddress
from icvit.data.shards import Source
from icvit.targets.base import Target


class TrainLabels:
    def __init__(self, source: Source, rows: pa.Table, target: Target) -> None:
        self.classes = target.names(rows)
        self.targets = target.read(rows, self.classes, source.name)
        self.balancing_weights = target.balancing_weights(self.targets, len(self.classes))
        self.starts = np.cumsum([0, *(shard.samples for shard in source.manifest.shards)])
        self.row_at = np.zeros(self.starts[-1], np.int64)
        self.row_at[self.starts[rows["shard"].to_numpy()] + rows["slot"].to_numpy()] = np.arange(len(rows))

    def of(self, samples: Sequence[SampleAddress]) -> np.ndarray:
        return self.targets[self.row_at[[self.starts[sample.shard] + sample.slot for sample in samples]]]
