"""One optimiser step: precision, accumulation, gradient exchange, and on a GPU its compiled and captured forms."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from icvit import compiler, distributed, hardware, tensorfile
from icvit.console import say
from icvit.models.kernels import use_kernel
from icvit.training import agreement, parallel
from icvit.training.config import TrainingConfig
from icvit.training.cuda_graphs import CapturedStep, CaptureError, CudaGraphs, Scalars, Step
from icvit.training.objective import Objective
from icvit.training.optimizer import Optimizer

if TYPE_CHECKING:
    from icvit.methods.base import Method

BF16_ROUNDING = 2**-8


class Trainer:
    """Takes optimiser steps on an objective, whose weights it moves to the device.

    On a GPU, the first compiled step and the first captured one are checked against plain ones. If one fails or
    differs, the run goes on without it. Each process decides for itself, as its all-reduces stay the same.
    """

    def __init__(self, objective: Objective, config: TrainingConfig, device: torch.device, compiled: bool) -> None:
        self.device, self.compiled = device, compiled
        self.precision = hardware.pick_precision(config.precision, device)
        self.objective = objective.to(device, hardware.weight_dtype(self.precision))
        self.sharded = config.parallel == "fsdp" and distributed.world_size() > 1
        if config.recompute:
            parallel.recompute_blocks(objective)
        if self.sharded:
            parallel.shard(objective, device)
        else:
            distributed.copy_from_first(objective.parameters())
        peak_lr = config.optimizer.peak_lr(config.batch_size)
        self.optimizer = Optimizer(objective, config.optimizer, peak_lr, config.steps or 0, self.precision)
        self.failures = torch.zeros((), dtype=torch.int64, device=device)  # steps in a row that were not finite
        self.exchanged: Tensor | None = None  # one for all graphs, as each keeps the tensors of its all-reduces
        if distributed.world_size() > 1 and not self.sharded:
            weights = list(self.optimizer.parameters.values())
            self.exchanged = weights[0].new_empty(sum(map(Tensor.numel, weights)))
        on_gpu = device.type == "cuda"
        self.graphs = CudaGraphs(device) if on_gpu and config.cuda_graph and not self.sharded else None
        self.compiled_unchecked, self.graph_unchecked = on_gpu and compiled, True

    def __call__(self, micro_batches: Sequence[Any], step: int) -> Scalars:
        """One step. Returns the scalars to log, still on the device."""
        self.optimizer.schedule(step)
        self.objective.schedule(step)
        with hardware.tf32(self.device), self.graphs.on_own_stream() if self.graphs else nullcontext():
            batch = self.graphs.stage(micro_batches) if self.graphs else micro_batches
            if self.compiled_unchecked:
                self._check_compiled(batch)
            captured = self.graphs and (self.graphs.find() or self._capture(self.graphs))
            return captured() if captured else self._step(batch)

    def _step(self, micro_batches: Sequence[Any]) -> Scalars:
        scalars = self._backward_or_fall_back(micro_batches)
        if self.exchanged is not None:
            distributed.average(self.optimizer.gradients(), self.exchanged)
        loss = distributed.all_sum(scalars["loss"])  # so that all processes skip a bad step together
        applied, norm = self.optimizer.step(loss)
        self.objective.after_step(applied)
        # In fp16, gradients overflow whenever a larger loss scale is tried. That is no failure.
        failed = ~loss.isfinite() if self.precision == "fp16" else ~applied
        self.failures.add_(1).mul_(failed)
        return scalars | {"grad_norm": norm, "skipped": ~applied}

    def _backward(self, micro_batches: Sequence[Any], compiled: bool) -> Scalars:
        """Give the parameters this process's gradients."""
        self.objective.zero_grad()
        scalars: Scalars = {}
        with compiler.compiling(compiled):
            with torch.no_grad(), hardware.autocast(self.device, self.precision):
                prepared = self.objective.prepare(micro_batches)
            for batch in prepared:
                with hardware.autocast(self.device, self.precision):
                    loss, terms = self.objective(batch)
                self.optimizer.backward(loss / len(prepared))
                for name, value in {"loss": loss, **terms}.items():
                    scalars[name] = scalars.get(name, 0) + value.detach() / len(prepared)
        return scalars

    def _backward_or_fall_back(self, micro_batches: Sequence[Any]) -> Scalars:
        """A batch of a new shape can need new kernels at any step, and in only one of the processes."""
        if not self.compiled or self.device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return self._backward(micro_batches, self.compiled)
        reduced: list[Tensor] = []
        try:
            with distributed.repeatable(reduced):
                return self._backward(micro_batches, True)
        except (torch.OutOfMemoryError, torch.distributed.DistError):
            raise
        except Exception as error:
            self._stop_compiling(error)
        with distributed.repeatable(reduced):
            return self._backward(micro_batches, False)

    def _check_compiled(self, micro_batches: Sequence[Any]) -> None:
        def outcome(backward: Step) -> agreement.Outcome:
            loss = distributed.all_sum(backward(micro_batches)["loss"])
            return {"loss": [loss], "gradient": self.optimizer.gradients()}

        def rounded_otherwise() -> agreement.Outcome:
            weights = [weight.detach() for weight in self.objective.parameters()]
            with agreement.restoring(weights):
                torch._foreach_mul_(weights, 1 + BF16_ROUNDING)
                return outcome(plain)

        self.compiled_unchecked, plain = False, partial(self._backward, compiled=False)
        with nullcontext() if self.sharded else distributed.alone():  # shards must take equally many passes
            fast = outcome(self._backward_or_fall_back)
            try:
                if self.compiled and (cause := agreement.difference(fast, outcome(plain), rounded_otherwise)):
                    self._stop_compiling(cause)
            except torch.OutOfMemoryError:
                say("The compiled step was not checked, as a plain one does not fit in the GPU's memory.")

    def _stop_compiling(self, cause: object) -> None:
        self.compiled = False
        compiler.warn_of_fallback("compiled step", cause, "compile=false")

    def _capture(self, graphs: CudaGraphs) -> CapturedStep | None:
        if not graphs.is_due():
            return None
        try:
            plain = self._try(partial(self._step, graphs.batch)) if self.graph_unchecked else None
            captured, self.graph_unchecked = graphs.capture(self._step), False
            if not (cause := plain and agreement.difference(self._try(captured), plain)):
                return captured
        except (CaptureError, torch.OutOfMemoryError) as error:
            cause = str(error)
        self.graphs = None
        graphs.release()
        compiler.warn_of_fallback("CUDA graph", cause, "cuda_graph=false")
        return None

    def _try(self, step: Callable[[], Scalars]) -> agreement.Outcome:
        """Take a step and undo it.

        The gradient is read from the optimiser's averages. Of the weights' changes only the sizes count: a GPU adds in
        no fixed order, and Muon magnifies that noise until it turns their directions.
        """
        weights, averages = [weight.detach() for weight in self.objective.parameters()], self.optimizer.averages()
        old_weights, old_averages = ([tensor.clone() for tensor in tensors] for tensors in (weights, averages))
        with distributed.alone(), agreement.restoring([*self.state().values(), self.failures]):
            return {
                "loss": [step()["loss"]],
                "gradient": list(torch._foreach_sub(averages, old_averages)),
                "step size": list(torch._foreach_norm(torch._foreach_sub(weights, old_weights))),
            }

    def with_whole_weights(self, work: Callable[[], dict[str, float]]) -> dict[str, float]:
        """For validation, which calls the objective's models directly."""
        if self.graphs:
            self.graphs.make_room()
        if not self.sharded:
            return work()
        with torch.no_grad(), parallel.gathered(self.objective):
            scores: dict[str, float] = self.objective.run_outside_step(work)
        return scores

    def state(self) -> dict[str, Tensor]:
        """The live tensors, sharded if the objective is."""
        parts = {"task": self.objective.state_dict(), "optimizer": self.optimizer.state()}
        return {f"{part}.{name}": value for part, tensors in parts.items() for name, value in tensors.items()}

    def load(self, checkpoint: Path) -> None:
        saved, own = tensorfile.read_tensors(checkpoint, "task."), self.objective.state_dict()
        self.objective.load_state_dict({name: parallel.placed_like(own[name], value) for name, value in saved.items()})
        self.optimizer.load_state(tensorfile.read_tensors(checkpoint, "optimizer."))


def make_trainer(method: "Method[Any]", device: torch.device) -> Trainer:
    config = method.config
    # The whole run decides whether to compile, so that a resumed one computes as it did before.
    images = (config.steps or 0) * config.batch_size / distributed.world_size()
    use_kernel(config.attention, device)
    return Trainer(
        method.objective,
        config,
        device,
        compiler.should_compile(config.compile, device, images * method.flop_per_image),
    )
