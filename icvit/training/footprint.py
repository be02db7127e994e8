"""An estimate of a step's memory, and the least accumulation that makes it fit. On a CPU, trying gets one killed."""

from dataclasses import dataclass

import torch

from icvit import distributed, hardware, memory
from icvit.console import say
from icvit.errors import require
from icvit.training.config import TrainingConfig

# Over the tensors that the backward pass needs: temporary ones, and the gaps that the allocator leaves.
OVERHEAD = {"cpu": 1.9, "cuda": 1.3}
WORKSPACE = {"cpu": 0.3e9, "cuda": 3e9}  # the libraries' own memory, and a chunk of the loss
VALUES_PER_WEIGHT = 7  # itself, its gradient and averages, the teacher's or best one, casts and a checkpoint's copy


@dataclass(frozen=True)
class Footprint:
    weights: int
    depth: int
    width: int
    mlp_ratio: int
    tokens: int  # that have gradients, of one image
    pixels: int  # of all the views of one image

    def step_bytes(self, config: TrainingConfig, device: torch.device, accumulate: int, recompute: bool) -> float:
        precision = hardware.pick_precision(config.precision, device)
        narrow, wide = hardware.DTYPES[precision].itemsize, hardware.weight_dtype(precision).itemsize
        block = 2 * wide + (6 + self.mlp_ratio) * narrow  # two residuals; two norms, q, k, v, attention and the MLP
        blocks = self.depth * wide + 2 * block if recompute else (self.depth + 1) * block
        images = config.batch_size // distributed.world_size()
        activations = images // accumulate * self.tokens * self.width * blocks + 2 * images * self.pixels * wide
        shards = distributed.world_size() if config.parallel == "fsdp" else 1
        return VALUES_PER_WEIGHT * wide * self.weights / shards + OVERHEAD[device.type] * activations


def fit_to_memory(config: TrainingConfig, given: set[str], footprint: Footprint, device: torch.device) -> None:
    """Raise `accumulate`, and then turn on `recompute`, unless they are `given`. Neither changes what is learned."""
    sharers = hardware.local_processes() if device.type == "cpu" else 1
    room = -distributed.greatest([-memory.free(device) // sharers], device)[0]
    groups = config.batch_size // (config.group_size or 1) // distributed.world_size()
    counts = [count for count in range(1, groups + 1) if groups % count == 0 and "accumulate" not in given]
    switches = [config.recompute] if "recompute" in given else [False, True]
    needs = {
        (count, recompute): footprint.step_bytes(config, device, count, recompute)
        for recompute in switches
        for count in counts or [config.accumulate]
    }
    leanest = min(needs, key=needs.__getitem__)
    require(
        needs[leanest] / OVERHEAD[device.type] < room,
        f"A step needs about {needs[leanest] / 1e9:.1f} GB with accumulate={leanest[0]} recompute={leanest[1]}, and "
        f"{room / 1e9:.1f} GB are free. Ask for more memory, or lower group_size, model.image_size or model.width.",
    )
    chosen = next((choice for choice, need in needs.items() if need + WORKSPACE[device.type] < room), leanest)
    if chosen != (config.accumulate, config.recompute):
        say(f"To fit in {room / 1e9:.1f} GB: accumulate={chosen[0]} recompute={str(chosen[1]).lower()}")
    config.accumulate, config.recompute = chosen
