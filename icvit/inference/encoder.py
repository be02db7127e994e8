"""A frozen model applied to the rows of one source."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import torch

from icvit import distributed, hardware
from icvit.data.images import Inputs, Preprocessing, batch_slices
from icvit.data.loader import stream
from icvit.data.shards import Source
from icvit.inference.frozen_model import FrozenModel, Outputs

Forward = Callable[[Inputs], Outputs]

MAX_ROWS, MAX_VALUES = 4096, 2**25  # of the features that are held at a time, and lost to an interruption


@dataclass(eq=False, repr=False, kw_only=True)
class Encoder(FrozenModel):
    source: Source

    def run(
        self, rows: pa.Table, advance: Callable[[int], None] | None = None, forward: Forward | None = None
    ) -> Outputs:
        """The outputs for `rows` of the source's table, in their order, on the CPU of every process."""
        share = -(-len(rows) // distributed.world_size())
        mine = rows.slice(min(distributed.rank() * share, len(rows)), share)
        parts = []
        for outputs in self.batches(mine if len(mine) else rows.slice(0, 1), forward):  # if idle, for the shapes
            parts.append(outputs)
            if advance:
                advance(len(next(iter(outputs.values()))) * distributed.world_size())
        joined = {name: torch.cat([part[name] for part in parts])[: len(mine)] for name in parts[0]}
        return {name: distributed.concatenate(values).cpu() for name, values in joined.items()}

    def batches(self, rows: pa.Table, forward: Forward | None = None) -> Iterator[Outputs]:
        """The outputs for `rows`, batch by batch, on the device. `forward` takes the place of calling the encoder."""
        planes, places = len(self.channels), np.column_stack([rows["shard"], rows["slot"]])
        pixels = planes * np.multiply(rows["height"], rows["width"], dtype=np.int64)
        batches = [places[part] for part in batch_slices(pixels.tolist(), self.batch_size(planes))]
        read = _Read(self.source, batches, self.source.channel_indices(self.channels), self.preprocessing)
        workers = hardware.pick_workers(self.config.workers, self.device)
        for stacks in stream(read, range(len(batches)), workers, self.device):
            outputs = self.compute(partial(forward or self, self.inputs(stacks)), len(rows) * planes)
            yield {name: values.float() for name, values in outputs.items()}

    def rows_at_a_time(self, blocks: int, apart: bool) -> int:
        """For features from so many `blocks`, with the channels `apart` or averaged."""
        groups = len(self.channels) if apart and not self.description.finetuned else 1
        return int(np.clip(MAX_VALUES // (groups * (blocks + 2) * self.description.backbone.width), 1, MAX_ROWS))

    def narrowed(self, places: Sequence[int]) -> "Encoder":
        """The same model on some of its channels."""
        statistics = self.statistics and [self.statistics[n] for n in places]
        return replace(self, channels=[self.channels[n] for n in places], statistics=statistics)


@dataclass
class _Read:
    """Gives a batch by its number, scaled. Loader workers get this, and not the model."""

    source: Source
    batches: Sequence[np.ndarray]  # (n, 2) each: shard and slot
    channels: Sequence[int]
    preprocessing: Preprocessing

    def __call__(self, number: int) -> list[Inputs]:
        places = self.batches[number].tolist()
        return self.preprocessing.scale([self.source.read_valid(shard, slot, self.channels) for shard, slot in places])
