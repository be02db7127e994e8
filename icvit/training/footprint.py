"""An estimate of a step's memory, and the least accumulation that makes it fit. On a CPU, trying gets one killed."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch

from icvit import distributed, hardware, memory
from icvit.console import say
from icvit.errors import require
from icvit.models.config import ViTConfig
from icvit.training.config import TrainingConfig

# Over the tensors that the backward pass needs: temporary ones, and the gaps that the allocator leaves.
OVERHEAD = {"cpu": 1.9, "cuda": 1.3}
WORKSPACE = {"cpu": 0.5e9, "cuda": 3e9}  # the libraries' own memory, and a chunk of the loss
VALUES_PER_WEIGHT = 7  # itself, its gradient and averages, the teacher's or best one, casts and a checkpoint's copy
KEPT_LOGITS = {"cpu": 2**26, "cuda": 0}  # the most that a block's attention keeps


class Split(NamedTuple):
    """The settings that decide how much of a step is in memory at once."""

    accumulate: int
    recompute: bool
    group_size: int

    def __str__(self) -> str:
        return " ".join(f"{key}={value}".lower() for key, value in self._asdict().items())


@dataclass(frozen=True)
class Footprint:
    model: ViTConfig
    weights: int
    lengths: list[int]  # of one image's sequences of tokens that have gradients
    pixels: int  # of all the views of one image

    def step_bytes(self, config: TrainingConfig, device: torch.device, split: Split) -> float:
        precision = hardware.pick_precision(config.precision, device)
        narrow, wide = hardware.DTYPES[precision].itemsize, hardware.weight_dtype(precision).itemsize
        images, model = config.batch_size // distributed.world_size(), self.model
        values = images // split.accumulate * sum(self.lengths) * model.width
        logits = images // split.accumulate * sum(length**2 for length in self.lengths) * model.heads
        block = values * (2 * wide + (6 + model.mlp_ratio) * narrow)  # two residuals, two norms, attention and the MLP
        block += min(logits, KEPT_LOGITS[device.type]) * narrow
        blocks = model.depth * values * wide + 2 * block if split.recompute else (model.depth + 1) * block
        shards = distributed.world_size() if config.parallel == "fsdp" else 1
        fixed = VALUES_PER_WEIGHT * wide * self.weights / shards + 2 * images * self.pixels * wide
        return fixed + OVERHEAD[device.type] * blocks


def fit_to_memory(config: TrainingConfig, fixed: Collection[str], footprint: Footprint, device: torch.device) -> None:
    """Take the first of `_splits` that fits."""
    sharers = hardware.local_processes() if device.type == "cpu" else 1
    room = -distributed.greatest([-memory.free(device) // sharers], device)[0]
    needs = {split: footprint.step_bytes(config, device, split) for split in _splits(config, fixed)}
    leanest = min(needs, key=needs.__getitem__)
    require(
        needs[leanest] / OVERHEAD[device.type] < room,
        f"A step needs about {needs[leanest] / 1e9:.1f} GB with {leanest}, and {room / 1e9:.1f} GB are free. "
        "Ask for more memory, or lower model.image_size or the model's size.",
    )
    chosen = next((split for split, need in needs.items() if need + WORKSPACE[device.type] < room), leanest)
    if chosen != next(iter(needs)):
        say(f"To fit in {room / 1e9:.1f} GB: {chosen}")
    config.accumulate, config.recompute, config.group_size = chosen


def _splits(config: TrainingConfig, fixed: Collection[str]) -> list[Split]:
    """Accumulating is free, recomputing costs time, and smaller sub-batches change KoLeo's and mixing's pairs."""
    size, images = config.group_size or 1, config.batch_size // distributed.world_size()
    splits = [Split(config.accumulate, config.recompute, size)]
    if "accumulate" not in fixed:
        counts = range(config.accumulate + 1, images // size + 1)
        splits += [splits[0]._replace(accumulate=count) for count in counts if images % (count * size) == 0]
    if "recompute" not in fixed:
        splits.append(splits[-1]._replace(recompute=True))
    if "accumulate" not in fixed and "group_size" not in fixed:
        smaller = [less for less in range(size - 1, 1, -1) if images % less == 0]
        splits += [Split(images // less, splits[-1].recompute, less) for less in smaller]
    return splits
