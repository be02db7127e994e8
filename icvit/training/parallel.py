"""Two ways to fit a larger model: sharding it over processes (FSDP2), and activation checkpointing."""

import contextvars
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from icvit import distributed
from icvit.training.objective import Objective


def blocks(objective: Objective) -> list[nn.Module]:
    """The transformer blocks of all the objective's models, frozen copies too: the members of lists named `blocks`."""
    lists = [module for name, module in objective.named_modules() if name.rpartition(".")[2] == "blocks"]
    return [block for members in lists for block in members.children()]


def recompute_blocks(objective: Objective) -> None:
    """Keep only each block's input, and run the block again in the backward pass. Parameter names stay as they are."""
    for block in blocks(objective):
        block.forward = _recomputed(weakref.WeakMethod(block.forward))  # a cycle would keep the weights alive


def _recomputed(method: weakref.WeakMethod[Callable[..., Any]]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        forward = method()
        assert forward
        if not torch.is_grad_enabled():
            return forward(*arguments, **keywords)
        # On a GPU the second pass runs in another thread, which must compile if the first did.
        context = contextvars.copy_context()
        return checkpoint(context.run, forward, *arguments, use_reentrant=False, preserve_rng_state=False, **keywords)

    return call


def shard(objective: Objective, device: torch.device) -> None:
    """Leave each process its part of every parameter. A block is made whole only while it runs."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(device.type, (distributed.world_size(),))
    for module in (*blocks(objective), objective):
        fully_shard(module, mesh=mesh)
    for method in ("prepare", "run_outside_step"):
        register_fsdp_forward_method(objective, method)


@contextmanager
def gathered(objective: Objective) -> Iterator[None]:
    """Keeps a sharded objective whole, so that processes may call its blocks unequally often."""
    modules: list[Any] = blocks(objective)
    for module in modules:
        module.set_reshard_after_forward(False)
        module.unshard()
    yield
    for module in modules:
        module.set_reshard_after_forward(True)
        module.reshard()
    objective.reshard()  # type: ignore[operator]


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded. Every process must ask."""
    gather = getattr(tensor, "full_tensor", None)  # importing DTensor to ask would slow every start
    return gather() if gather else tensor


def placed_like(model: Tensor, tensor: Tensor) -> Tensor:
    """A whole tensor that every process has, on the device of `model` and sharded as it is."""
    if not hasattr(model, "device_mesh"):
        return tensor.to(model.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)  # type: ignore[attr-defined]
