"""Timing a method's real steps, for `icvit bench` and to fit a run to its `minutes`."""

import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from icvit import config as configs
from icvit import distributed, hardware
from icvit.console import hushed, say
from icvit.data.damage import DamageLog, ReplacingDamaged, ZeroFilledSource
from icvit.data.loader import stream
from icvit.errors import require
from icvit.training.config import SCORES_A_RUN, TrainingConfig
from icvit.training.meter import Meter
from icvit.training.request import RunRequest
from icvit.training.trainer import Trainer, make_trainer

if TYPE_CHECKING:
    from icvit.methods.base import Method

WARMUP_STEPS = 10
TIMED_SHARE, TIMED_SECONDS = 0.01, (1, 30)  # each of two trials takes this share of the minutes, within these bounds
SPARE = 0.05  # of the time, for checkpoints and a machine that slows


def time_steps(
    trainer: Trainer, batches: Callable[[int], Sequence[Any]], config: TrainingConfig, seconds: float
) -> dict[str, float]:
    """A row of metrics of about so many `seconds` of steps, and the `warmup_seconds` before them."""
    device = trainer.device
    workers = hardware.pick_workers(config.workers, device)
    # Long enough to empty the loader's queue, and to compile and capture the usual shapes of batch.
    warmup = WARMUP_STEPS + 2 * workers if device.type == "cuda" else 1
    meter, started = Meter(config.batch_size), time.perf_counter()

    def is_over() -> bool:
        return bool(distributed.greatest([time.perf_counter() > meter.started + seconds], device)[0])

    with closing(stream(batches, range(2**40), workers, device)) as loaded:
        for _ in range(warmup):
            trainer(next(loaded), 0)["loss"].item()
        meter.restart()
        while len(meter.steps) < 2 or not is_over():
            with meter.waiting():
                batch = next(loaded)
            meter.add(trainer(batch, 0))
        return meter.read() | {"warmup_seconds": meter.started - started}


def fit_to_minutes(request: RunRequest[Any], device: torch.device) -> None:
    """Give the request the steps that its minutes allow. Defaults that follow the steps change their cost, so twice."""
    minutes, started = request.config.minutes, time.perf_counter()
    say(f"Timing steps, to fit the run into {minutes:g} minutes.")
    seconds = float(np.clip(60 * minutes * TIMED_SHARE, *TIMED_SECONDS))
    every = configs.build(request.method.schema, request.settings).eval_every  # as it was given
    for last in (False, True):
        config = request.config
        with hushed(), tempfile.TemporaryDirectory() as folder:  # the run's own folder is not made yet
            method, damage = request.build(device), DamageLog(Path(folder), config.max_damaged)
            trainer, batches = make_trainer(method, device), ReplacingDamaged(method.batches, method.samples, damage)
            a_step = config.batch_size / time_steps(trainer, batches, config, seconds)["images_per_s"]
            setup, a_score = _time_validation(method, trainer, damage) if last and config.eval_every else (0, 0)
        left = 60 * minutes * (1 - SPARE) - (time.perf_counter() - started) - setup
        if every:  # more steps bring more scores; there is also a first and a last
            steps = (left - 2 * a_score) / (a_step + a_score / every)
        else:
            steps = (left - (1 + SCORES_A_RUN) * a_score) / a_step
        (short,) = distributed.greatest([-int(steps)], device)
        remedy = "eval_every=0" if a_score and left > a_step else "a smaller model"
        require(short < 0, f"minutes={minutes:g} leaves no time for a step. Give more, or {remedy}.")
        request.set_steps(-short)
        del method, trainer, batches
    request.announce()


def _time_validation(method: "Method[Any]", trainer: Trainer, damage: DamageLog) -> tuple[float, float]:
    """Seconds to choose the validation rows, and to score them once."""
    started = time.perf_counter()
    validate = method.validator([ZeroFilledSource(source, damage) for source in method.sources], {})
    ready = time.perf_counter()
    trainer.with_whole_weights(lambda: validate(0))
    return ready - started, time.perf_counter() - ready
