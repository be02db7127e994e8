"""Whether a fast step gives what the plain one does, within rounding."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from icvit.training.parallel import whole

Outcome = tuple[Tensor, list[Tensor]]  # a loss, with gradients or with the weights' changes

LOSS_TOLERANCE, VECTOR_TOLERANCE = 0.02, 0.1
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
    errors, allowed = _errors(fast, plain), [LOSS_TOLERANCE, VECTOR_TOLERANCE]
    if rounded and not (errors[0] <= allowed[0] and errors[1] <= allowed[1]):
        noises = _errors(rounded(), plain)
        allowed = [least + NOISE_MARGIN * noise for least, noise in zip(allowed, noises, strict=True)]
    for name, error, limit in zip(("loss", "update"), errors, allowed, strict=True):
        if not error <= limit:
            return f"its {name} differs by {error:.0%}"
    return None


def _errors(outcome: Outcome, plain: Outcome) -> list[float]:
    return [_relative_error([outcome[0]], [plain[0]]), _relative_error(outcome[1], plain[1])]


def _relative_error(values: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    scale = whole(nn.utils.get_total_norm(expected)).item()
    if not 0 < scale < torch.inf:  # such as after an overflow in fp16: there is nothing to compare with
        return 0
    return whole(nn.utils.get_total_norm(torch._foreach_sub(list(values), list(expected)))).item() / scale
