"""What pretraining and finetuning share: opening a run, new or resumed, and training it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from icvit import config as configs
from icvit import distributed, hardware
from icvit.console import say
from icvit.data.loader import stream
from icvit.data.shards import Source
from icvit.errors import require
from icvit.training.config import TrainingConfig
from icvit.training.loop import Loop
from icvit.training.run import Run
from icvit.training.stepper import Stepper
from icvit.training.task import Task
from icvit.weights.store import Weights

Config = TypeVar("Config", bound=TrainingConfig)

# These change how a run goes, not what it learns, so they may differ when it resumes.
HARMLESS = ("workers", "log_every", "checkpoint_every", "compile", "accumulate")


class RunRequest:
    """A training command, and the run folder that it starts or resumes."""

    def __init__(
        self, schema: type[Config], words: Sequence[str], sources: Sequence[Source], weights: Weights | None, out: Path
    ) -> None:
        self.run = Run(out)
        self.record: dict[str, Any] = {
            "job": schema.section,
            "settings": configs.gather(schema, words),
            "data": [[source.name, source.fingerprint] for source in sources],
            "addresses": [source.address for source in sources],  # for the report; data may move between resumes
            "weights": weights.fingerprint if weights else None,
        }
        self.resumes = self.run.exists()
        require(
            self.resumes or not out.exists() or (out.is_dir() and all(map(self.run.owns, out.iterdir()))),
            f"{out} exists and is not a run. Give a new or empty folder as --out.",
        )

    def config(self, schema: type[Config], resolve: Callable[[Config], None]) -> Config:
        """The saved config if the run exists, else the requested one, with `resolve` filling in derived values."""
        requested = configs.build(schema, self.record["settings"])
        resolve(requested)
        if not self.resumes:
            return requested
        saved = self.run.record()
        for key, what in (("job", "command"), ("data", "data"), ("weights", "--weights")):
            self._refuse_if(saved[key] != self.record[key], [f"{what}: {saved[key]} -> {self.record[key]}"])
        # Both commands are read with today's defaults, so that only what the user changed shows.
        original, config = configs.build(schema, saved["settings"]), configs.load(schema, [str(self.run.config_file)])
        resolve(original)
        before, stored, now = configs.flatten(original), configs.flatten(config), configs.flatten(requested)
        changed = [key for key in now if now[key] not in (before[key], stored[key]) and key not in HARMLESS]
        self._refuse_if(bool(changed), [f"{key}: {stored[key]} -> {now[key]}" for key in changed])
        for key in HARMLESS:
            setattr(config, key, getattr(requested, key))
        return config

    def _refuse_if(self, differs: bool, differences: list[str]) -> None:
        opening = f"{self.run.folder} was started differently. Repeat its command to resume, or use another --out."
        require(not differs, "\n  ".join([opening, *differences]))

    def finished(self, config: TrainingConfig) -> bool:
        done = self.resumes and self.run.last_step() == config.steps
        if done:
            say(f"{self.run.folder} has already finished its {config.steps} steps.")
        return done

    def train(
        self,
        task: Task,
        config: TrainingConfig,
        device: torch.device,
        make_batches: Callable[[int], Sequence[Any]],
        validate: Callable[[int], dict[str, float]],
        header: dict[str, Any],
        flop_per_image: float,
    ) -> None:
        images = ((config.steps or 0) - (self.run.last_step() or 0)) * config.batch_size / distributed.world_size()
        compiled = hardware.should_compile(config.compile, device, images * flop_per_image)
        stepper = Stepper(task, config, device, compiled)
        workers = hardware.pick_workers(config.workers, device)
        say(
            f"Running on {distributed.world_size()} x {device.type} in {stepper.precision}, with {workers} loader "
            f"workers each{'; compiling makes the first step slow' if compiled else ''}."
        )
        distributed.barrier()  # all have seen the folder as it was
        if not self.resumes and distributed.rank() == 0:
            self.run.create(configs.to_yaml(config), self.record)
        Loop(
            stepper, config, self.run, lambda steps: stream(make_batches, steps, workers, device), validate, header
        ).train()
        say(f"Saved to {self.run.folder}")


def take_architecture(config: Any, settings: configs.Settings, weights: Weights) -> None:
    """With --weights the architecture comes from them. Only the input size may be set anew."""
    size = config.model.image_size if "model.image_size" in settings else weights.description.backbone.image_size
    config.model = configs.restore(type(config.model), asdict(weights.description.backbone) | {"image_size": size})


def batch_layout(config: TrainingConfig) -> distributed.BatchLayout:
    return distributed.BatchLayout(
        config.batch_size, config.group_size or 1, config.accumulate, distributed.world_size(), distributed.rank()
    )


def announce(config: TrainingConfig, sources: Sequence[Source], shares: np.ndarray, sizes: Sequence[int]) -> None:
    """What will happen, before the first step."""
    steps, optimizer = config.steps or 0, config.optimizer
    say(
        f"{steps:,} steps at a global batch of {config.batch_size}. The learning rate rises to {optimizer.lr:.3g} "
        f"over {round(optimizer.warmup * steps):,} steps."
    )
    for source, share, rows in zip(sources, shares, sizes, strict=True):
        channels = source.manifest.channels
        say(
            f"  {source.name}: {share:.1%} of samples; {rows:,} train images, each seen "
            f"{share * steps * config.batch_size / rows:,.1f} times; {len(channels)} {source.manifest.dtype} channels "
            f"from {min(channel.min for channel in channels):g} to {max(channel.max for channel in channels):g}"
        )
