"""Batches from worker processes to the device, and what the batches of every method share."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.data import DataLoader, Dataset

from icvit.buffers import Packed, pack
from icvit.data.augment.canvas import shrink
from icvit.data.order import WINDOW_SHARDS, SampleAddress, SampleOrder, Stream, generator
from icvit.data.scaling import Normalization, Scaled, standardize, statistics_for
from icvit.data.shards import DamagedSampleError, Source
from icvit.data.workers import starting
from icvit.errors import UserError

Batch = TypeVar("Batch")

SUBSTITUTE_DRAWS = 100
PACKED_BYTES = 2**20  # a larger tensor travels alone, which spares copying it
QUEUED_BATCHES = 16  # of all workers together, unless each has only one


@dataclass
class DataConfig:
    weights: dict[str, float] = field(default_factory=dict)  # source name -> its part of the mix; default: by size
    normalize: Normalization = "levels"  # how planes are scaled; see pretraining.md
    fit: Literal["pad", "crop"] = "pad"  # of an image that is not square, the model sees all, or its central square


def stream(
    make: Callable[[int], Batch], numbers: Sequence[int], workers: int, device: torch.device
) -> Generator[Batch, None, None]:
    """`make(number)` for each number in order, computed ahead by `workers` processes, with its tensors on `device`."""
    on_gpu = device.type == "cuda"
    with starting(workers) as options:
        loader = DataLoader(
            _Calls(make, packed=on_gpu),
            batch_size=None,
            sampler=numbers,
            collate_fn=_unchanged,
            pin_memory=on_gpu,
            prefetch_factor=int(np.clip(QUEUED_BATCHES // workers, 1, 2)) if workers else None,
            generator=torch.Generator(),  # so that starting the workers leaves the global generator alone
            **options,
        )
        batches = iter(loader)
    uploads = torch.cuda.Stream(device) if on_gpu else None
    try:
        for batch in batches:
            if isinstance(batch, UserError):
                raise batch
            yield _upload(batch, device, uploads) if uploads else batch
    except (ConnectionResetError, ConnectionRefusedError, EOFError) as error:  # torch names other deaths itself
        if not workers:
            raise
        raise RuntimeError("A DataLoader worker died while it handed over a batch. Is memory short?") from error


def _upload(batch: Packed, device: torch.device, uploads: torch.cuda.Stream) -> Any:
    """On a stream of its own, so that the copy overlaps the step before."""
    user = torch.cuda.current_stream(device)

    def copy(tensor: Tensor) -> Tensor:
        with torch.cuda.stream(uploads):
            moved = tensor.to(device, non_blocking=True)
        moved.record_stream(user)  # or the next upload could overwrite it while a step reads it
        return moved

    batch = tree_map_only(Tensor, copy, batch)
    user.wait_stream(uploads)
    return batch.unpack()


class _Calls(Dataset[Any], Generic[Batch]):
    def __init__(self, make: Callable[[int], Batch], packed: bool) -> None:
        self.make, self.packed = make, packed

    def __getitem__(self, number: int) -> Batch | Packed | UserError:
        try:
            batch = self.make(number)
        except UserError as error:  # handed over as a value: the DataLoader would put a traceback in its message
            return error
        return pack(batch, torch.device("cpu"), PACKED_BYTES) if self.packed else batch


def _unchanged(batch: Batch) -> Batch:
    return batch


class TrainingSamples:
    """The train splits of several sources as one endless sequence of sub-batches."""

    def __init__(
        self,
        sources: Sequence[Source],
        shares: np.ndarray,
        normalize: Normalization,
        seed: int,
        group_size: int,
        rows: Sequence[pa.Table] | None = None,
    ) -> None:
        self.sources = [source.keeping(WINDOW_SHARDS + 1) for source in sources]
        self.normalize, self.seed, self.group_size = normalize, seed, group_size
        self.damaged: set[SampleAddress] = set()  # found by `read`, and then avoided by `sub_batch`
        self.order = SampleOrder(sources, shares, seed, rows)

    def sub_batch(self, number: int) -> tuple[list[SampleAddress], np.random.Generator]:
        """A sub-batch's samples, and the generator of everything that is random about them."""
        samples = self.order.between(number * self.group_size, (number + 1) * self.group_size)
        if self.damaged:
            samples = [self._sound(sample, number * self.group_size + place) for place, sample in enumerate(samples)]
        return samples, generator(self.seed, Stream.SUB_BATCH, number)

    def _sound(self, sample: SampleAddress, position: int) -> SampleAddress:
        rng = generator(self.seed, Stream.SUBSTITUTE, position)
        for _ in range(SUBSTITUTE_DRAWS):
            if sample not in self.damaged:
                return sample
            sample = self.order.any_of(sample.source, rng)
        raise UserError(f"All of {self.sources[sample.source].address} seems damaged. Copy or pack it again.")

    def read(self, sample: SampleAddress, channels: Sequence[int], view_size: int) -> tuple[np.ndarray, Scaled]:
        """Standardised (C, H, W) planes, and how they were scaled."""
        planes = self.pixels(sample, channels)
        scaled = self.scale(planes, sample.source, channels)
        # Crops of a huge image are shrunk anyway. Averaging it down to 2-4 view sizes first bounds a batch's memory.
        return shrink(planes, min(planes.shape[1:]) // (2 * view_size)), scaled

    def pixels(self, sample: SampleAddress, channels: Sequence[int]) -> np.ndarray:
        """(C, H, W) in stored units, with NaN for missing pixels."""
        with self.noting_damage(sample):
            return self.sources[sample.source].read_valid(sample.shard, sample.slot, channels)

    def scale(self, planes: np.ndarray, source: int, channels: Sequence[int]) -> Scaled:
        """Standardise those channels of a source in place."""
        statistics = [self.sources[source].manifest.channels[channel] for channel in channels]
        return standardize(planes, statistics_for(self.normalize, statistics), self.normalize)

    @contextmanager
    def noting_damage(self, sample: SampleAddress) -> Iterator[None]:
        try:
            yield
        except DamagedSampleError:
            self.damaged.add(sample)
            raise


def concatenate(sub_batches: Sequence[Batch]) -> Batch:
    """Join tuples of tensors along their first axis."""
    return tree_map(lambda *tensors: torch.cat(tensors), *sub_batches)
