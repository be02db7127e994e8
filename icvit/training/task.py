"""What the loop asks of the thing that it trains."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn


class ParameterRule(NamedTuple):
    """How one parameter is optimised."""

    module: str  # parameters of one module are clipped together
    lr_scale: float = 1.0
    frozen_steps: int = 0  # its rate is 0 until then


class Task(nn.Module):
    """`forward(prepared)` returns a micro-batch's mean loss, and named scalars to log."""

    leaves_parameters_unused = False  # true if some steps give a trainable parameter no gradient
    shapes_vary = False  # true if they differ between steps: a size that changes is then compiled once, for any value

    def rule(self, parameter_name: str) -> ParameterRule:
        raise NotImplementedError

    def stage(self, micro_batches: Sequence[Any], step: int) -> Sequence[Any]:
        """The work that depends on the step's number or on the images' sizes.

        Unless `shapes_vary`, what follows it does the same operations at every step, so a GPU can replay them.
        """
        return micro_batches

    def prepare(self, staged: Sequence[Any]) -> Sequence[Any]:
        """The work without gradients that must see the whole step. Returns one argument of `forward` each."""
        return staged

    def lend(self, work: Callable[[], Any]) -> Any:
        """Runs work that uses the task's models outside a step. A sharded task hooks this to gather its weights."""
        return work()

    def after_step(self, step: int, applied: Tensor) -> None:
        """Runs after the optimiser. `applied` is false if the step was skipped for not being finite."""

    def report(self) -> dict[str, float]:
        """Figures about the latest step that are too slow to compute at every one."""
        return {}

    def concern(self, row: dict[str, float]) -> str | None:
        """What a row of metrics says is going wrong, in words."""
        return None
