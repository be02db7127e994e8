"""Starting loader workers so that they neither inherit a held lock nor end before their job has saved."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver, resource_tracker
from types import ModuleType
from typing import Any

from icvit import distributed


@contextmanager
def starting(count: int) -> Iterator[dict[str, Any]]:
    """The options of a DataLoader whose `count` workers are started within this block."""
    if not count or sys.platform != "linux":
        yield {"num_workers": count}
        return
    # A fork copies the locks that other threads hold, and never frees them. Gloo and NCCL have such threads.
    method = "forkserver" if distributed.world_size() > 1 else "fork"
    if method == "forkserver":
        loaded = [name for name in sys.modules if name.startswith("icvit.") and "__main__" not in name]
        forkserver.set_forkserver_preload(loaded)
        for start in (resource_tracker.ensure_running, forkserver.ensure_running):
            before = _block_stop_signals()  # workers end with their server, so it must outlast them too
            start()
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")  # or workers would run it again
    gc.freeze()  # a forked worker must not collect its parent's garbage, as it cannot free a GPU's memory
    try:
        yield {"num_workers": count, "multiprocessing_context": method, "worker_init_fn": _outlast_stop_signals}
    finally:
        gc.unfreeze()
        sys.modules["__main__"] = script


def _block_stop_signals() -> set[int | signal.Signals]:
    return signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR2, signal.SIGINT})


def _outlast_stop_signals(_worker: int) -> None:
    """Schedulers and Ctrl-C signal all of a job's processes, and training needs batches until it has saved."""
    owner = multiprocessing.parent_process()
    assert owner

    def exit_when_the_loader_says_or_is_gone() -> None:
        while owner.is_alive():
            heard = signal.sigtimedwait({signal.SIGTERM}, 1)
            if heard and heard.si_pid == owner.pid:
                break
        os._exit(0)

    _block_stop_signals()
    threading.Thread(target=exit_when_the_loader_says_or_is_gone, daemon=True).start()
