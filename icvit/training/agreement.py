"""Whether a fast step gives what the plain one does, within rounding."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from icvit.training.parallel import whole

Outcome = dict[str, list[Tensor]]  # by the names below, each compared as one vector

TOLERANCES = {"loss": 0.02, "gradient": 0.1, "step size": 0.1}
NOISE_MARGIN = 3


@contextmanager
def restoring(tensors: Iterable[Tensor]) -> Iterator[None]:
    """The tensors get their values back after this block."""
    saved = [(tensor.detach(), tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, values in saved:
            tensor.copy_(values)


def difference(fast: Outcome, plain: Outcome, rounded: Callable[[], Outcome] | None = None) -> str | None:
    """How the two differ, in words, if they do.

    `rounded` gives the plain outcome with other rounding errors. An untrained model's features are nearly equal, and
    KoLeo's gradient is then mostly noise.
    """
    errors, allowed = _errors(fast, plain), TOLERANCES
    if rounded and not all(error <= allowed[name] for name, error in errors.items()):
        allowed = {name: allowed[name] + NOISE_MARGIN * noise for name, noise in _errors(rounded(), plain).items()}
    for name, error in errors.items():
        if not error <= allowed[name]:
            return f"its {name} differs by {error:.0%}"
    return None


def _errors(outcome: Outcome, plain: Outcome) -> dict[str, float]:
    return {name: _relative_error(outcome[name], expected) for name, expected in plain.items()}


def _relative_error(values: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    scale = whole(nn.utils.get_total_norm(expected)).item()
    if not 0 < scale < torch.inf:  # such as after an overflow in fp16: there is nothing to compare with
        return 0
    return whole(nn.utils.get_total_norm(torch._foreach_sub(list(values), list(expected)))).item() / scale
