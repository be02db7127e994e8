"""The interface between the training loop and a loss."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn


class ParameterRule(NamedTuple):
    """How one parameter is optimised."""

    module: str  # parameters of one module are clipped together
    lr_scale: float = 1.0
    frozen_steps: int = 0  # its rate is 0 until then


class Objective(nn.Module):
    """`forward(prepared)` returns a micro-batch's mean loss, and named scalars to log.

    A GPU replays `prepare`, `forward` and `after_step`, so for batches of one shape they must do the same operations.
    In each step, all processes must give gradients to the same parameters.
    """

    def rule(self, parameter_name: str) -> ParameterRule:
        raise NotImplementedError

    def schedule(self, step: int) -> None:
        """Write whatever depends on the step's number into buffers."""

    def prepare(self, micro_batches: Sequence[Any]) -> Sequence[Any]:
        """The work without gradients that must see the whole step. Returns one argument of `forward` each."""
        return micro_batches

    def run_outside_step(self, work: Callable[[], Any]) -> Any:
        """For work that uses the models directly. FSDP hooks this to gather their weights."""
        return work()

    def after_step(self, applied: Tensor) -> None:
        """Runs after the optimiser. `applied` is false if the step was skipped for not being finite."""

    def report(self) -> dict[str, float]:
        """Figures about the latest step that are too slow to compute at every one."""
        return {}

    def concern(self, row: dict[str, float]) -> str | None:
        """What a row of metrics says is going wrong, in words."""
        return None
