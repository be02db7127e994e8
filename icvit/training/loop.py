"""The training loop: steps, logging, validation, checkpoints and stopping."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from icvit import distributed
from icvit.console import progress, say
from icvit.errors import require
from icvit.training.config import TrainingConfig
from icvit.training.meter import Meter
from icvit.training.saver import Saver
from icvit.training.signals import STOP_SIGNALS, Stopped, StopRequest
from icvit.training.sinks import Log
from icvit.training.trainer import Trainer

MAX_FAILED_STEPS = 5  # in a row, with a loss or gradient that is not finite
# These two make the host wait for the device, so they are not done at every step.
COUNT_FAILURES_EVERY, AGREE_EVERY = 20, 4


@dataclass
class Loop:
    trainer: Trainer
    config: TrainingConfig
    validate: Callable[[int], dict[str, float]]  # scores after so many steps, already told to the user
    log: Log
    saver: Saver
    stop: StopRequest
    concern: str | None = None  # the last warning shown

    def begin(self) -> None:
        """What only a run with no checkpoint does."""
        if self.config.eval_every and (scores := self._validate(0)):
            self.log({"step": 0, **scores})
        if self.config.steps == 0:
            self.saver.save(0, self.trainer.state())

    def train(self, start: int, batches: Iterator[Sequence[Any]]) -> None:
        """From `start` to the last step, or until asked to stop. `batches` gives each step's micro-batches."""
        steps, meter, stopping = self.config.steps or 0, Meter(self.config.batch_size), False
        with progress("Training", steps, done=start) as advance:
            done = start
            while done < steps and not stopping:
                with meter.waiting():
                    micro_batches = next(batches)
                meter.add(self.trainer(micro_batches, done))
                done, note = done + 1, None
                stopping, overdue = self._agree(done)
                score = self._due(done, self.config.eval_every)
                save = stopping or overdue or self._due(done, self.config.checkpoint_every)
                report = score or save or self._due(done, self.config.log_every)
                if report or done % COUNT_FAILURES_EVERY == 0:
                    self._check_failures(done)
                if report:
                    note = self._report(done, meter, score)
                    if save:
                        self.saver.save(done, self.trainer.state())
                    meter.restart()
                advance(1, note)
        distributed.on_first(self.saver.wait)  # a process that left now could get the writer killed
        if done < steps:
            (urgency,) = distributed.greatest([self.stop.urgency], self.trainer.device)  # a cancel may have come since
            cause = STOP_SIGNALS[urgency - 1]
            say(f"Stopped by {cause.name} and saved step {done}. The same command resumes.")
            raise Stopped(cause)

    def _due(self, done: int, every: int | None) -> bool:
        return bool(every and (done % every == 0 or done == self.config.steps))

    def _agree(self, done: int) -> tuple[bool, bool]:
        """Whether any process was asked to stop, and whether by any one's clock it is time to save."""
        self.saver.check()
        if distributed.world_size() > 1 and done % AGREE_EVERY:
            return False, False
        urgency, overdue = distributed.greatest([self.stop.urgency, self.saver.overdue()], self.trainer.device)
        return bool(urgency), bool(overdue)

    def _check_failures(self, done: int) -> None:
        require(
            self.trainer.failures < MAX_FAILED_STEPS,
            f"Stopped at step {done}: {int(self.trainer.failures)} steps in a row gave a loss or gradient that is not "
            "finite. None of them changed the weights. Lower optimizer.lr, or try precision=fp32.",
        )

    def _report(self, done: int, meter: Meter, score: bool) -> str:
        """Log a row, and return its summary."""
        rate = self.trainer.optimizer.learning_rate(done - 1)
        row = {"step": done, **meter.read(), "lr": rate, **self.trainer.objective.report()}
        concern = self.trainer.objective.concern(row)
        if concern and concern != self.concern:
            say(f"Warning at step {done}: {concern}")
        self.concern = concern
        self.log(row | (self._validate(done) if score else {}))
        return _summary(row)

    def _validate(self, done: int) -> dict[str, float]:
        return self.trainer.with_whole_weights(lambda: self.validate(done))


def _summary(row: dict[str, float]) -> str:
    formats = {
        "loss": "loss {:.3f}",
        "images_per_s": "{:.4g} images/s",
        "data_wait": "data wait {:.0%}",
        "teacher_entropy": "entropy {:.2f}",
        "prototype_use": "prototype use {:.0%}",
        "feature_rank": "rank {:.0f}",
    }
    return "  ".join(text.format(row[name]) for name, text in formats.items() if name in row)
