"""The one training loop: steps, logging, validation and checkpoints."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from icvit import distributed
from icvit.console import progress, say
from icvit.errors import require
from icvit.training.config import TrainingConfig
from icvit.training.meter import Meter
from icvit.training.run import Run
from icvit.training.stepper import Stepper

MAX_FAILED_STEPS = 5  # in a row, with a loss or gradient that is not finite


@dataclass
class Loop:
    stepper: Stepper
    config: TrainingConfig
    run: Run
    batches: Callable[[range], Iterator[Sequence[Any]]]  # the micro-batches of each of these steps
    validate: Callable[[int], dict[str, float]]  # scores after so many steps, already told to the user
    header: dict[str, Any]  # stored in every checkpoint

    def train(self) -> None:
        """Train from the newest checkpoint, or from the start, to the last step."""
        steps, start = self.config.steps or 0, self._resume()
        meter, concern = Meter(self.config.batch_size), None
        batches = self.batches(range(start, steps))
        with progress("Training", steps, done=start) as advance:
            for step in range(start, steps):
                with meter.waiting():
                    micro_batches = next(batches)
                meter.add(self.stepper(micro_batches, step))
                done, note = step + 1, None
                score, save = self._due(done, self.config.eval_every), self._due(done, self.config.checkpoint_every)
                if score or save or self._due(done, self.config.log_every):
                    row = self._row(done, meter)
                    concern = self._voice(row, concern)
                    self._log(row | (self.validate(done) if score else {}))
                    if save:
                        self._save(done)
                    note = _summary(row)
                    meter.restart()
                advance(1, note)

    def _due(self, done: int, every: int | None) -> bool:
        return bool(every and (done % every == 0 or done == self.config.steps))

    def _resume(self) -> int:
        """The number of steps already taken."""
        done = self.run.last_step()
        distributed.barrier()  # all have looked before any writes
        if distributed.rank() == 0:
            self.run.forget_after(-1 if done is None else done)
        if done is not None:
            self.stepper.load(self.run.checkpoints()[-1])
            say(f"Resuming after step {done}.")
            return done
        if self.config.eval_every and (scores := self.validate(0)):
            self._log({"step": 0, **scores})
        if self.config.steps == 0:
            self._save(0)
        return 0

    def _row(self, done: int, meter: Meter) -> dict[str, float]:
        require(
            self.stepper.failures < MAX_FAILED_STEPS,
            f"Stopped at step {done}: {int(self.stepper.failures)} steps in a row gave a loss or gradient that is not "
            "finite. None of them changed the weights. Lower optimizer.lr, or try precision=fp32.",
        )
        rate = self.stepper.optimizer.learning_rate(done - 1)
        return {"step": done, **meter.read(), "lr": rate, **self.stepper.task.report()}

    def _voice(self, row: dict[str, float], last_concern: str | None) -> str | None:
        concern = self.stepper.task.concern(row)
        if concern and concern != last_concern:
            say(f"Warning at step {row['step']}: {concern}")
        return concern

    def _log(self, row: dict[str, float]) -> None:
        if distributed.rank() == 0:
            self.run.log(row)

    def _save(self, done: int) -> None:
        if distributed.rank() == 0:
            self.run.save_checkpoint(done, self.stepper.state(), self.header)
        distributed.barrier()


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
