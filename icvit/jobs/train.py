"""Training an opened run: the loop, joined to its batches, its folder and the signals that stop it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, Protocol

import torch

from icvit import distributed, hardware
from icvit.console import say
from icvit.data.damage import Replacing
from icvit.data.loader import TrainingSamples, stream
from icvit.jobs.runs import RunRequest
from icvit.training.loop import Loop
from icvit.training.saver import Saver, set_damaged_aside
from icvit.training.signals import Stopped, listening
from icvit.training.sinks import metrics_log
from icvit.training.status import Status
from icvit.training.stepper import Stepper
from icvit.training.task import Task


class Batches(Protocol):
    @property
    def samples(self) -> TrainingSamples: ...

    def __call__(self, step: int) -> Sequence[Any]:
        """This process's micro-batches."""


def train(
    request: RunRequest[Any],
    task: Task,
    device: torch.device,
    batches: Batches,
    validate: Callable[[int], dict[str, float]],
    header: dict[str, Any],
    flop_per_image: float,
) -> None:
    """From the newest sound checkpoint, or from the start, to the last step. `header` goes into every checkpoint."""
    run, config = request.run, request.config
    images = (config.steps - (run.last_step() or 0)) * config.batch_size / distributed.world_size()
    compiled = hardware.should_compile(config.compile, device, images * flop_per_image)
    stepper, workers = Stepper(task, config, device, compiled), hardware.pick_workers(config.workers, device)
    say(
        f"Running on {distributed.world_size()} x {device.type} in {stepper.precision}, with {workers} loader "
        f"workers each{'; compiling makes the first step slow' if compiled else ''}."
    )
    saver, make = Saver(run, header, config.checkpoint_minutes), Replacing(batches, batches.samples, request.damage)
    with listening() as stop, _held(request) as done, saver.thread, metrics_log(run, config, done) as log:
        loop = Loop(stepper, config, validate, log, saver, stop)
        if done is None:
            loop.begin()
        else:
            stepper.load(run.checkpoint_of(done))
            say(f"Resuming after step {done}.")
        with closing(stream(make, range(done or 0, config.steps), workers, device)) as steps:
            loop.train(done or 0, steps)
    if damaged := run.damaged_samples():
        say(f"Damaged samples that were left out: {len(damaged)}. They are listed in {run.damage_folder}")
    say(f"Saved to {run.folder}")


@contextmanager
def _held(request: RunRequest[Any]) -> Iterator[int | None]:
    """Keep other jobs out and the status true. Yields the step of the checkpoint to resume from, if there is one."""
    status, ending = Status(request.run), None

    def take() -> int | None:
        status.acquire()
        request.create()
        set_damaged_aside(request.run)
        status.start()
        return request.run.last_step()

    distributed.barrier()  # all have seen the folder as it was
    try:
        done = distributed.on_first(take)
        with status.recording_errors():
            yield done
        ending = "finished"
    except Stopped:
        ending = "stopped"
        raise
    finally:
        with closing(status):
            if ending and distributed.rank() == 0:
                status.write(ending)
