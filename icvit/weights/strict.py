"""Strict loading: every missing or unexpected tensor is named."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from icvit.errors import require


def load_strictly(
    model: nn.Module, tensors: Mapping[str, Tensor], origin: str, may_be_new: Callable[[str], bool] = lambda _: False
) -> list[str]:
    """Load all of `tensors`, or refuse them one by one. Returns the names that keep their fresh values."""
    wanted = model.state_dict()
    new = [name for name in wanted if name not in tensors]
    faults = [f"{name}: missing" for name in new if not may_be_new(name)]
    for name, tensor in tensors.items():
        if name not in wanted:
            faults.append(f"{name}: the model has no place for it")
        elif tensor.shape != wanted[name].shape:
            faults.append(f"{name}: has shape {tuple(tensor.shape)}, where {tuple(wanted[name].shape)} is needed")
        elif not tensor.isfinite().all():
            faults.append(f"{name}: holds values that are not finite")
    require(not faults, "\n  ".join([f"The weights in {origin} do not fit the model:", *faults]))
    model.load_state_dict(wanted | dict(tensors))
    return new
