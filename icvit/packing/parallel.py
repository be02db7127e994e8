"""Work spread over processes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from typing import TypeVar

import joblib
from threadpoolctl import threadpool_limits

from icvit.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_WORKERS = 16  # by default; more mostly wait for the disk, and each may hold a shard in memory


def in_parallel(work: Callable[[Item], Result], tasks: Sequence[Item], workers: int | None) -> Iterator[Result]:
    """Results in the order of `tasks`. Workers are fresh processes, so a caller may hold threads or a GPU."""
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
