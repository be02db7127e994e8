"""Training an opened run: the loop, joined to its batches, its folder and the signals that stop it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from icvit import distributed, hardware
from icvit.console import say
from icvit.data.damage import ReplacingDamaged
from icvit.data.loader import stream
from icvit.errors import explaining_memory_errors
from icvit.runs.status import Status
from icvit.training.footprint import fit_to_memory
from icvit.training.loop import Loop
from icvit.training.request import RunRequest
from icvit.training.saver import Saver, set_damaged_aside
from icvit.training.signals import Stopped, listening
from icvit.training.sinks import metrics_log
from icvit.training.timing import fit_to_minutes
from icvit.training.trainer import make_trainer
from icvit.weights.store import header

if TYPE_CHECKING:
    from icvit.methods.base import Method


def train(request: RunRequest[Any], device: torch.device) -> None:
    """From the newest sound checkpoint, or from the start, to the last step."""
    with explaining_memory_errors(
        "Raise accumulate or set recompute=true, which change nothing else; or ask for more."
    ):
        if request.config.minutes:
            _fit_to_memory(request, device)
            fit_to_minutes(request, device)
        if request.config.steps:
            _fit_to_memory(request, device)
        _train(request, request.build(device), device)


def _fit_to_memory(request: RunRequest[Any], device: torch.device) -> None:
    fixed = {*request.settings, *(["group_size"] if request.resumes else [])}
    fit_to_memory(request.config, fixed, request.config.footprint(request.sources), device)


def _train(request: RunRequest[Any], method: "Method[Any]", device: torch.device) -> None:
    run, config = request.run, request.config
    first_scores = next((row for row in run.metrics() if row["step"] == 0), {})
    validate = method.validator(request.validated_sources(), first_scores)
    trainer, workers = make_trainer(method, device), hardware.pick_workers(config.workers, device)
    say(
        f"Running on {distributed.world_size()} x {device.type} in {trainer.precision}, with {workers} loader "
        f"workers each{'; compiling makes the first step slow' if trainer.compiled else ''}."
    )
    learned = method.learned_images() if distributed.rank() == 0 else None  # which alone saves
    saver = Saver(run, header(method.description, f"task.{method.weights_prefix}", learned), config.checkpoint_minutes)
    make = ReplacingDamaged(method.batches, method.samples, request.damage)
    with listening() as stop, _held(request) as done, saver.thread, metrics_log(run, config, done) as log:
        loop = Loop(trainer, config, validate, log, saver, stop)
        if done is None:
            loop.begin()
        else:
            trainer.load(run.checkpoint_of(done))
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
