"""Work spread over processes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import joblib
from threadpoolctl import threadpool_limits

from icvit.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_WORKERS = 16  # by default; more mostly wait for the disk, and each may hold a shard in memory

Spread = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]  # as `map`
_spread: ContextVar[Spread | None] = ContextVar("spread", default=None)


@contextmanager
def spread_by(spread: Spread) -> Iterator[None]:
    """Within it, work goes to a cluster, in the place of this machine's workers."""
    token = _spread.set(spread)
    try:
        yield
    finally:
        _spread.reset(token)


def on_the_cluster(work: Callable[[Item], Result], tasks: Sequence[Item]) -> Iterator[Result]:
    """For work that only waits for files: here it would take longer to send to a worker than to do."""
    return (_spread.get() or map)(work, tasks)


def in_parallel(work: Callable[[Item], Result], tasks: Sequence[Item], workers: int | None) -> Iterator[Result]:
    """Results in the order of `tasks`. Workers are fresh processes, so a caller may hold threads or a GPU."""
    if spread := _spread.get():
        yield from spread(work, tasks)
        return
    count = min(joblib.cpu_count(), MOST_WORKERS) if workers is None else workers
    if min(count, len(tasks)) <= 1:
        with threadpool_limits(1):  # as joblib does in its workers: threads slow down products this small
            yield from map(work, tasks)
        return
    pool = joblib.Parallel(count, return_as="generator", batch_size=1, max_nbytes=None, idle_worker_timeout=10)
    try:
        yield from pool(map(joblib.delayed(work), tasks))
    except BrokenExecutor as error:
        raise UserError(
            "A packing process was killed, most likely for lack of memory. Run the command again with fewer --workers."
        ) from error
