"""`icvit bench`: how fast a training command runs on this machine, what fits, and what limits it."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from icvit import distributed, hardware, memory
from icvit.commands.train import open_run
from icvit.console import hushed, say
from icvit.data.loader import stream
from icvit.errors import require, suggest
from icvit.files import Addresses
from icvit.methods.base import Method
from icvit.training.request import DEFAULT_METHODS
from icvit.training.timing import time_steps
from icvit.training.trainer import make_trainer

MEMORY_MARGIN = 0.85  # leaves room for fragmentation, validation and the checkpoint's copy
LEAST_PROBED = 16  # below this, memory hardly follows the batch size
LOADER_BOUND, PRODUCT_BOUND = 0.1, 0.4  # shares of the time spent waiting for data, and of the matrix rate


def bench(
    command: str, *settings: str, data: Addresses, weights: str | Path | None = None, seconds: float = 10
) -> dict[str, Any]:
    """Take the real steps of `pretrain` or `finetune` for about `seconds`, on one device. No run is written."""
    require(command in DEFAULT_METHODS, f"'{command}' cannot be timed. {suggest(command, DEFAULT_METHODS)}")
    require(distributed.launch_rank() == 0, "bench times one device. Run it without torchrun.")
    device = hardware.pick_device()
    with tempfile.TemporaryDirectory() as folder:
        request = open_run(command, *settings, data=data, out=folder, weights=weights)
    config = request.config
    require(config.steps, "steps=0 leaves nothing to time.")

    def build(**changes: Any) -> Method[Any]:
        with hushed():
            return request.build(device, **changes)

    say("Trying growing batches.")
    largest = _largest_batch(build, config.batch_size // config.accumulate, device)
    count = config.batch_size // config.group_size
    fitting = [n for n in range(config.accumulate, count + 1) if count % n == 0 and config.batch_size // n <= largest]
    require(fitting, f"About {largest} images fit at a time. Set group_size to that or less, or recompute=true.")
    say("Timing steps.")
    timed = _time_steps(build(accumulate=fitting[0]), device, seconds)
    waits, multiplies = timed["data_wait"] > LOADER_BOUND, timed["matrix_share"] > PRODUCT_BOUND
    steps = int(60 * config.minutes * timed["images_per_s"] / config.batch_size) if config.minutes else config.steps
    return {
        "hardware": hardware.describe(device),
        **timed,
        "batch_size": config.batch_size,
        "accumulate": fitting[0],
        "largest_batch": largest,
        "steps": steps,
        "run_seconds": timed["warmup_seconds"] + steps * config.batch_size / timed["images_per_s"],
        "limit": "loader" if waits else "matrix products" if multiplies else "small operations",
    }


def _largest_batch(build: Callable[..., Method[Any]], wanted: int, device: torch.device) -> int:
    """Doubles the batch up to the `wanted` one while the next would fit, and extends the line of the peaks.

    Running out of memory is no test: on a CPU it gets the process killed.
    """
    peaks: dict[int, int] = {}
    room, size, largest = MEMORY_MARGIN * (memory.held(device) + memory.free(device)), 2, 0
    while not peaks or size <= min(max(wanted, LEAST_PROBED), largest):
        method = build(batch_size=size, group_size=2, accumulate=1, compile="false", cuda_graph=False)
        if not peaks:  # where channels are sampled, the step that draws the most decides
            heaviest = max(range(40), key=lambda step: _values(method.batches(step)))
        memory.reset_peak(device)
        trainer = make_trainer(method, device)
        for batch in stream(method.batches, [heaviest] * 2, 0, device):  # the second holds the optimiser's state too
            trainer(batch, 0)
        del method, trainer, batch
        peaks[size] = memory.peak(device)
        smaller = max(2, size // 4)  # with one peak there is no line yet: guess that half of it is the weights'
        per_image = (peaks[size] - peaks[smaller]) / (size - smaller) if size > 2 else peaks[size] / 4
        largest = max(size, size + int((room - peaks[size]) / max(per_image, 1e5)))
        size *= 2
    return largest


def _values(batch: Any) -> int:
    return sum(leaf.numel() for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor))


def _time_steps(method: Method[Any], device: torch.device, seconds: float) -> dict[str, Any]:
    memory.reset_peak(device)
    trainer = make_trainer(method, device)
    row = time_steps(trainer, method.batches, method.config, seconds)
    peak = memory.peak(device)
    return {
        "precision": trainer.precision,
        "compiled": trainer.compiled,
        "workers": hardware.pick_workers(method.config.workers, device),
        "images_per_s": row["images_per_s"],
        "data_wait": row["data_wait"],
        "matrix_share": row["images_per_s"] * method.flop_per_image / hardware.matrix_rate(device, trainer.precision),
        "peak_gb": peak / 1e9,
        "warmup_seconds": row["warmup_seconds"],
    }
