"""Writing checkpoints while training goes on, and finding the one to resume from."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor

from icvit import distributed, tensorfile
from icvit.console import say
from icvit.errors import require
from icvit.runs.run import Run
from icvit.training.parallel import whole


class Saver:
    """The first process writes, one checkpoint at a time. Training waits only for the copy to host memory."""

    def __init__(self, run: Run, header: dict[str, Any], minutes: float) -> None:
        self.run, self.header, self.minutes = run, header, minutes
        self.thread, self.saved_at = ThreadPoolExecutor(1), time.monotonic()
        self.writing: Future[None] | None = None

    def overdue(self) -> bool:
        return time.monotonic() - self.saved_at > 60 * self.minutes

    def save(self, step: int, state: dict[str, Tensor]) -> None:
        """Every process must call this, as each may hold a part of the state."""
        self.wait()
        writes, copies = distributed.rank() == 0, {}
        for name, part in state.items():
            tensor = whole(part.detach())
            if writes:
                copies[name] = tensor.to("cpu", copy=True)
        if writes:
            self.writing = self.thread.submit(self._write, step, copies)
        self.saved_at = time.monotonic()

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self.writing and self.writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self.writing = self.writing, None
        if writing:
            writing.result()

    def _write(self, step: int, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            require(
                tensor.isfinite().all(),
                f"Stopped at step {step}, and did not save it: {name} is not finite. "
                "Lower optimizer.lr, or try precision=fp32.",
            )
        self.run.save_checkpoint(step, tensors, self.header)


def set_damaged_aside(run: Run) -> None:
    """Make the run's newest checkpoint a sound one. Damaged ones are renamed, never deleted."""
    checkpoints, damaged = run.checkpoints(), []
    while checkpoints and not tensorfile.is_sound(checkpoints[-1]):
        damaged.append(checkpoints.pop())
    require(
        checkpoints or not damaged,
        f"Every checkpoint of {run.folder} is damaged. Restore one, or delete them to start from step 0.",
    )
    for path in damaged:
        say(f"Warning: {path} is damaged. Going back to {checkpoints[-1].name}.")
        path.replace(path.with_suffix(".damaged"))
