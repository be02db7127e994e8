"""Work that the processes of many jobs share through a folder. One leads, and all take the tasks that it puts there.

A process holds a task's lock while it works on it. If it dies, the lock goes, and another does that task again.
"""

import pickle
import random
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from icvit.errors import UserError
from icvit.files import atomic

PAUSE_SECONDS = 0.05, 1  # after a look that finds nothing to do: the first, and the longest
MOST_TRIES = 3  # or a task that kills its process would kill them all


class Queue:
    def __init__(self, folder: Path, processes: int) -> None:
        self.folder = folder
        self.most_open = 4 * processes  # so that the folder stays quick to list, however many tasks there are
        self.pause: float = PAUSE_SECONDS[0]

    def map(self, work: Callable[[Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
        """For the leader: results in the order of `tasks`. It works too, so it needs no other process to start."""
        batch, posted = uuid.uuid4().hex[:8], 0
        waiting: dict[str, int] = {}
        results: dict[int, Any] = {}

        def post(number: int) -> None:
            waiting[name := f"{batch}-{number}"] = number
            _save(self.folder / f"{name}.task", (work, tasks[number]))

        for wanted in range(len(tasks)):
            while wanted not in results:
                if wanted < posted and self._is_gone(f"{batch}-{wanted}"):
                    post(wanted)
                while posted < len(tasks) and len(waiting) < self.most_open:
                    post(posted)
                    posted += 1
                self.help()
                for path in self.folder.glob("*.result"):
                    if path.with_suffix(".task").exists():  # it may yet be done again
                        continue
                    if path.stem in waiting:
                        results[waiting.pop(path.stem)] = pickle.loads(path.read_bytes())
                    path.unlink()
            if isinstance(result := results.pop(wanted), UserError):
                raise result
            yield result

    def help(self) -> None:
        """Do one task, or wait a moment if none is free."""
        tasks = list(self.folder.glob("*.task"))
        for task in random.sample(tasks, len(tasks)):  # so that processes seldom reach for the same one
            if self._try(task):
                self.pause = PAUSE_SECONDS[0]
                return
        time.sleep(self.pause)
        self.pause = min(2 * self.pause, PAUSE_SECONDS[1])

    def clear(self) -> None:
        """Withdraw all tasks, and wait for those that have begun: they may write what a new leader's would."""
        for task in self.folder.glob("*.task"):
            with FileLock(task.with_suffix(".lock")):
                _remove(task)

    def _is_gone(self, name: str) -> bool:
        """As when someone has cleared out the logs. A result is saved before its task is removed."""
        return not any((self.folder / f"{name}{suffix}").exists() for suffix in (".task", ".result"))

    def _try(self, task: Path) -> bool:
        lock = FileLock(task.with_suffix(".lock"), timeout=0)
        try:
            lock.acquire()
        except Timeout:
            return False
        try:
            if content := _read(task):
                _save(task.with_suffix(".result"), _outcome(task, content))
            _remove(task)
            return bool(content)
        finally:
            lock.release()


def _read(task: Path) -> bytes:
    """Empty if another has done it since it was listed. NFS may answer `exists` from its cache, but not `open`."""
    try:
        return task.read_bytes()
    except FileNotFoundError:
        return b""


def _outcome(task: Path, content: bytes) -> Any:
    """Any other error ends this process, and leaves the task to another, which may be on a sounder node."""
    with task.with_suffix(".tries").open("ab") as tries:
        tries.write(b".")
        if tries.tell() > MOST_TRIES:
            return UserError(
                f"One part ended {MOST_TRIES} processes in turn; their logs say why. If they were killed, raise `mem` "
                "in the site file or pass fewer --workers. Launch it again to go on."
            )
    work, item = pickle.loads(content)
    try:
        return work(item)
    except UserError as error:
        return UserError(str(error))


def _save(path: Path, content: object) -> None:
    with atomic(path) as partial:
        partial.write_bytes(pickle.dumps(content))


def _remove(task: Path) -> None:
    for path in (task, task.with_suffix(".tries"), task.with_suffix(".lock")):
        path.unlink(missing_ok=True)
