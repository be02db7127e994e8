"""Collectives and the split of a batch over processes. With a single process, the collectives do nothing."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from icvit.errors import UserError, require

Result = TypeVar("Result")

PATIENCE = timedelta(minutes=30)  # with a process that neither answers nor ends, such as one on a lost node


@dataclass(frozen=True)
class BatchLayout:
    """How a global batch is split: over processes, then into micro-batches, which are made of whole sub-batches.

    Whatever couples samples is decided within a sub-batch, so the update does not depend on the split.
    """

    batch_size: int
    group_size: int
    accumulate: int = 1
    processes: int = 1
    rank: int = 0

    def __post_init__(self) -> None:
        sub_batches = self.batch_size // self.group_size
        fitting = [count for count in range(1, sub_batches + 1) if sub_batches % (count * self.accumulate) == 0]
        require(
            self.processes in fitting,
            f"batch_size={self.batch_size} is {sub_batches} sub-batches of {self.group_size}, which do not split "
            f"evenly over {self.processes} processes with accumulate={self.accumulate}. "
            + (f"Process counts that fit: {', '.join(map(str, fitting))}. Or change" if fitting else "Change")
            + " batch_size, group_size or accumulate.",
        )

    def sub_batches(self, step: int) -> list[range]:
        """This process's micro-batches, as ranges of sub-batch numbers counted from the start of the run."""
        per_step = self.batch_size // self.group_size
        size = per_step // (self.processes * self.accumulate)
        first = step * per_step + self.rank * self.accumulate * size
        return [range(first + index * size, first + (index + 1) * size) for index in range(self.accumulate)]


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the processes that torchrun or `icvit launch` started, if one of them did."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield
        return
    on_gpu = device.type == "cuda"
    local = int(os.environ["LOCAL_WORLD_SIZE"]) if dist.is_torchelastic_launched() else 1
    if on_gpu and local > torch.cuda.device_count():
        raise UserError(f"{local} processes cannot share {torch.cuda.device_count()} GPUs. Lower --nproc-per-node.")
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=PATIENCE, device_id=device if on_gpu else None)
    failed = False
    try:
        yield
    except Exception:
        failed = True
        raise
    finally:
        if not (failed and on_gpu):  # NCCL would wait for the others, which wait for this one
            dist.destroy_process_group()


def launch_rank() -> int:
    """The rank, also before the processes have joined and after they have parted."""
    return int(os.environ.get("RANK", "0"))


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


def on_first(work: Callable[[], Result]) -> Result:
    """Only the first process does the work. All wait for it, and get its result or the user's mistake."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except (UserError, OSError) as error:
            outcome[1] = str(error)
    dist.broadcast_object_list(outcome)
    require(outcome[1] is None, outcome[1])
    result: Result = outcome[0]
    return result


def greatest(numbers: Sequence[int], device: torch.device) -> list[int]:
    """Each number's maximum over processes. With several, the host waits for the device."""
    if world_size() == 1:
        return list(numbers)
    values = torch.tensor(numbers, dtype=torch.int64, device=device)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.tolist()


class Collective(NamedTuple):
    """An all-reduce, in place."""

    values: Tensor
    operation: Any = dist.ReduceOp.SUM


_interceptor: ContextVar[Callable[[Collective], None] | None] = ContextVar("interceptor", default=None)


@contextmanager
def intercepted(interceptor: Callable[[Collective], None]) -> Iterator[None]:
    """Within this block, the all-reduces of a step are handed to `interceptor` and not run."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


def alone() -> AbstractContextManager[None]:
    """Within this block a step leaves out its all-reduces, so that one process can try it without the others."""
    return intercepted(lambda collective: None)


def run_collective(collective: Collective) -> None:
    interceptor = _interceptor.get()
    interceptor(collective) if interceptor else dist.all_reduce(*collective)


def repeatable(results: list[Tensor]) -> AbstractContextManager[None]:
    """For work that one process may have to begin again. All-reduces add to `results`, and none is run twice."""
    earlier, outside = iter(list(results)), copy_context()

    def run(collective: Collective) -> None:
        if (result := next(earlier, None)) is None:
            outside.run(run_collective, collective)
            results.append(collective.values.clone())
        else:
            collective.values.copy_(result)

    return intercepted(run)


def _reduced(values: Tensor, operation: Any) -> Tensor:
    if world_size() > 1:
        values = values.clone()
        run_collective(Collective(values, operation))
    return values


def all_sum(values: Tensor) -> Tensor:
    """The sum over processes."""
    return _reduced(values, dist.ReduceOp.SUM)


def logsumexp(values: Tensor) -> Tensor:
    """The log of the sum of exponentials over processes."""
    if world_size() == 1:
        return values
    peak = _reduced(values, dist.ReduceOp.MAX)
    return all_sum((values - peak).exp()).log() + peak


def average(tensors: list[Tensor], room: Tensor) -> None:
    """Replace each tensor by its mean over processes, in one all-reduce of the start of `room`."""
    sizes = [tensor.numel() for tensor in tensors]
    flat = room[: sum(sizes)]
    parts = [part.view_as(tensor) for part, tensor in zip(flat.split(sizes), tensors, strict=True)]
    torch._foreach_copy_(parts, tensors)
    run_collective(Collective(flat.div_(world_size())))
    torch._foreach_copy_(tensors, parts)


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    """Equal seeds need not give equal weights on nodes with different processors."""
    for tensor in tensors if world_size() > 1 else ():
        dist.broadcast(tensor.detach(), 0)


def concatenate(rows: Tensor) -> Tensor:
    """Every process's rows, in rank order. Their counts may differ."""
    if world_size() == 1:
        return rows
    counts = torch.zeros(world_size(), dtype=torch.int64, device=rows.device)
    counts[rank()] = len(rows)
    lengths = all_sum(counts).tolist()
    padded = rows.new_zeros(max(lengths), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(parts, padded)
    return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])
