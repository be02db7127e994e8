"""One optimiser step: precision, accumulation and gradient exchange."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from icvit import distributed, hardware, tensorfile
from icvit.training import parallel
from icvit.training.config import TrainingConfig
from icvit.training.optimizer import Optimizer
from icvit.training.replay import Replayed
from icvit.training.task import Task


class Stepper:
    """Takes optimiser steps on a task, whose weights it moves to the device."""

    def __init__(self, task: Task, config: TrainingConfig, device: torch.device, compiled: bool) -> None:
        self.device, self.compiled = device, compiled
        self.precision = hardware.pick_precision(config.precision, device)
        self.task = task.to(device, hardware.weight_dtype(self.precision))
        self.sharded = config.parallel == "fsdp" and distributed.world_size() > 1
        if config.recompute:
            parallel.recompute_blocks(task)
        if self.sharded:
            parallel.shard(task, device)
        peak_lr = config.optimizer.peak_lr(config.batch_size)
        self.optimizer = Optimizer(task, config.optimizer, peak_lr, config.steps or 0, self.precision)
        self.failures = torch.zeros((), dtype=torch.int64, device=device)  # steps in a row that were not finite
        self.model: nn.Module = task if self.sharded or distributed.world_size() == 1 else parallel.replicate(task)
        self.gradients: Callable[[Sequence[Any]], dict[str, Tensor]] = self._gradients
        if (
            config.cuda_graph
            and device.type == "cuda"
            and self.model is task
            and not (self.sharded or task.shapes_vary)
        ):
            self.gradients = Replayed(self._gradients, list(task.parameters()))

    def __call__(self, micro_batches: Sequence[Any], step: int) -> dict[str, Tensor]:
        """One step. Returns the scalars to log, still on the device."""
        with hardware.compiling(self.compiled, self.task.shapes_vary):
            scalars = self.gradients(self.task.stage(micro_batches, step))
            loss = distributed.total(scalars["loss"])  # so that all processes skip a bad step together
            applied, norm = self.optimizer.step(step, loss)
            self.task.after_step(step, applied)
        # In fp16, gradients overflow whenever the scaler tries a larger scale. That is no failure.
        failed = ~loss.isfinite() if self.precision == "fp16" else ~applied
        self.failures = (self.failures + 1) * failed
        return scalars | {"grad_norm": norm, "skipped": ~applied}

    def _gradients(self, staged: Sequence[Any]) -> dict[str, Tensor]:
        with torch.no_grad(), hardware.autocast(self.device, self.precision):
            prepared = self.task.prepare(staged)
        scalars: dict[str, Tensor] = {}
        for number, batch in enumerate(prepared, start=1):
            for name, value in self._accumulate(batch, len(prepared), sync=number == len(prepared)).items():
                scalars[name] = scalars.get(name, 0) + value.detach() / len(prepared)
        return scalars

    def _accumulate(self, batch: Any, count: int, sync: bool) -> dict[str, Tensor]:
        hold_back = isinstance(self.model, DistributedDataParallel) and not sync
        with self.model.no_sync() if hold_back else nullcontext():  # type: ignore[operator]
            with hardware.autocast(self.device, self.precision):
                loss, scalars = self.model(batch)
            self.optimizer.backward(loss / count)
        return {"loss": loss, **scalars}

    def with_whole_weights(self, work: Callable[[], dict[str, float]]) -> dict[str, float]:
        """For validation, which calls the task's models directly."""
        if not self.sharded:
            return work()
        with torch.no_grad(), parallel.gathered(self.task):
            scores: dict[str, float] = self.task.lend(work)
        return scores

    def state(self) -> dict[str, Tensor]:
        """The live tensors, sharded if the task is."""
        parts = {"task": self.task.state_dict(), "optimizer": self.optimizer.state()}
        return {f"{part}.{name}": value for part, tensors in parts.items() for name, value in tensors.items()}

    def load(self, checkpoint: Path) -> None:
        saved, own = tensorfile.read_tensors(checkpoint, "task."), self.task.state_dict()
        self.task.load_state_dict({name: parallel.placed_like(own[name], value) for name, value in saved.items()})
        self.optimizer.load_state(tensorfile.read_tensors(checkpoint, "optimizer."))
