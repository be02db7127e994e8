"""Starts and watches the processes of `executor: local`, in place of the shell that ran the site's setup."""

import os
import sys
import threading
import time
from pathlib import Path
from subprocess import Popen

from submitit.local.local import LOCAL_REQUEUE_RETURN_CODE, Controller

GRACE_SECONDS = 3  # for the others to record their own errors
SHOWN_LINES = 3


class FailFastController(Controller):
    """submitit's waits for every process, while those that outlive a crash wait for the crashed one."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.pid = str(os.getpid())  # the job's id; submitit expects a shell to be its parent
        self.first_failure = threading.Lock()

    def start_tasks(self) -> None:
        super().start_tasks()
        for rank in range(self.ntasks):
            threading.Thread(target=self._watch, args=(self.tasks, rank, Path(self.stderrs[rank].name))).start()

    def _watch(self, tasks: list[Popen[str]], rank: int, log: Path) -> None:
        code = tasks[rank].wait()
        if code in (0, LOCAL_REQUEUE_RETURN_CODE) or not self.first_failure.acquire(blocking=False):
            return
        last_lines = log.read_text(errors="replace").splitlines()[-SHOWN_LINES:]
        print(f"Process {rank} ended with code {code}. The end of {log}:", *last_lines, sep="\n", file=sys.stderr)
        if any(task.poll() is None for task in tasks):
            time.sleep(GRACE_SECONDS)
        for task in tasks:
            task.kill()


if __name__ == "__main__":
    FailFastController(Path(sys.argv[1])).run(max_retry=sys.maxsize)  # the job counts its own requeues
