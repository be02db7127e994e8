"""A batch's tensors side by side in one buffer, so that one copy moves them all."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

ALIGNMENT = 128  # in bytes, so that kernels can use their widest loads


@dataclass(frozen=True)
class Slot:
    offset: int  # in bytes
    shape: torch.Size
    dtype: torch.dtype

    def within(self, buffer: Tensor) -> Tensor:
        size = self.shape.numel() * self.dtype.itemsize
        return buffer[self.offset : self.offset + size].view(self.dtype).view(self.shape).detach()


class Packed(NamedTuple):
    layout: Any  # the batch, with a slot in the place of each packed tensor
    buffer: Tensor  # of bytes

    def unpack(self) -> Any:
        """The batch. Its packed tensors are views of the buffer."""
        return tree_map_only(Slot, lambda slot: slot.within(self.buffer), self.layout)

    def fill(self, batch: Any) -> None:
        """Copy in a batch of this layout, with one kernel for each dtype."""
        pairs = defaultdict(list)
        for slot, tensor in zip(tree_leaves(self.layout), tree_leaves(batch), strict=True):
            if isinstance(slot, Slot) and slot.shape.numel():
                pairs[slot.dtype].append((slot.within(self.buffer), tensor.contiguous()))
        for same in pairs.values():
            torch._foreach_copy_(*zip(*same, strict=True))


def lay_out(batch: Any, largest: float = math.inf) -> tuple[Any, int]:
    """A layout for the tensors of up to `largest` bytes, and its size in bytes."""
    size = 0

    def place(tensor: Tensor) -> Slot | Tensor:
        nonlocal size
        if tensor.nbytes > largest:
            return tensor
        offset, size = size, size + math.ceil(tensor.nbytes / ALIGNMENT) * ALIGNMENT
        return Slot(offset, tensor.shape, tensor.dtype)

    return tree_map_only(Tensor, place, batch), size


def pack(batch: Any, device: torch.device, largest: float = math.inf) -> Packed:
    layout, size = lay_out(batch, largest)
    packed = Packed(layout, torch.empty(size, dtype=torch.uint8, device=device))
    packed.fill(batch)
    return packed
