"""What pretraining and finetuning share: opening a run, new or resumed."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import yaml

from icvit import config as configs
from icvit import distributed, tensorfile
from icvit.console import say
from icvit.data.damage import DamageLog, ZeroFilledSource
from icvit.data.shards import Source
from icvit.errors import require
from icvit.files import Addresses
from icvit.methods import adaptive
from icvit.methods.adaptive import Values
from icvit.packing.sources import open_sources
from icvit.runs.run import Run
from icvit.runs.status import Status
from icvit.training.config import TrainingConfig
from icvit.training.sinks import require_installed
from icvit.weights.store import load_weights

Config = TypeVar("Config", bound=TrainingConfig)

# These change how a run goes, not what it learns, so they may differ when it resumes.
HARMLESS = (
    *("workers", "compile", "cuda_graph", "attention", "accumulate", "parallel", "recompute"),
    *("log_every", "sinks", "checkpoint_every", "checkpoint_minutes", "max_damaged"),
)

# Settings that older runs do not have in their config.yaml, each with the value that stands for how those ran.
ADDED = {"data.fit": "crop"}


class RunRequest(Generic[Config]):
    """A training command, and the run folder that it starts or resumes. Making one writes nothing there."""

    def __init__(
        self,
        schema: type[Config],
        words: Sequence[str],
        data: Addresses,
        out: str | Path,
        weights: str | Path | None,
        resolve: "Callable[[Config, configs.Settings, RunRequest[Config]], Values]",
    ) -> None:
        """`resolve` fills in what follows from the data and the weights, and returns the values that it adapted."""
        self.settings, self.run = configs.gather(schema, words), Run(Path(out).expanduser())
        requested = configs.build(schema, self.settings)  # a typo should not wait for the data to be packed
        require_installed(requested.sinks)
        self.restarts = distributed.on_first(self._has_nothing_to_resume)
        self.resumes = self.run.exists() and not self.restarts
        self.first_release = self.resumes and self.run.is_first_release()
        self.sources = open_sources(data)
        self.start = load_weights(weights, self._heads(requested)) if weights else None
        self.record: dict[str, Any] = {
            "job": schema.section,
            "settings": self.settings,
            "data": [[source.name, source.fingerprint] for source in self.sources],
            "addresses": [source.address for source in self.sources],  # for the report; data may move between resumes
            "weights": self.start.fingerprint if self.start else None,
        }
        folder = self.run.folder
        require(
            self.run.exists() or not folder.exists() or (folder.is_dir() and all(map(self.run.owns, folder.iterdir()))),
            f"{folder} exists and is not a run. Give a new or empty folder as --out.",
        )
        asked = configs.flatten(requested)
        adapted = resolve(requested, self.settings, self)
        got = configs.flatten(requested)
        if overruled := [
            f"{key}={got[key]}" for key in self.settings if key.startswith("model.") and asked[key] != got[key]
        ]:
            say(f"The weights or the data decide these settings: {', '.join(overruled)}")
        self.config = self._saved_config(requested, resolve) if self.resumes else requested
        if adapted and not self.resumes:
            shown = (f"{key}={_as_typed(value)}" for key, value in sorted(adapted.items()))
            say(f"Chosen for this data and budget: {' '.join(shown)}")
        self.damage = DamageLog(self.run.damage_folder, self.config.max_damaged)

    def _has_nothing_to_resume(self) -> bool:
        """A run that ended badly before its first checkpoint may start differently."""
        return self.run.exists() and not self.run.has_saved() and Status(self.run).state() in ("failed", "killed")

    def _heads(self, requested: Any) -> int | None:
        """For a checkpoint that does not state them: as the run was started, or as the settings say."""
        if self.resumes:
            return int(yaml.safe_load(self.run.config_file.read_bytes())["model"]["heads"])
        alone = "model.heads" in self.settings and "model.width" not in self.settings  # a preset is of another model
        return requested.model.heads if alone else None

    def _saved_config(
        self, requested: Config, resolve: "Callable[[Config, configs.Settings, RunRequest[Config]], Values]"
    ) -> Config:
        saved, schema = self.run.record(), type(requested)
        for key, what in (("job", "command"), ("data", "data"), ("weights", "--weights")):
            self._refuse_if(saved[key] != self.record[key], [f"{what}: {saved[key]} -> {self.record[key]}"])
        # Both commands are read with today's defaults, so that only what the user changed shows.
        original = configs.build(schema, saved["settings"])
        config = configs.build(schema, ADDED | configs.gather(schema, [str(self.run.config_file)]))
        resolve(original, saved["settings"], self)
        before, stored, now = configs.flatten(original), configs.flatten(config), configs.flatten(requested)
        free = HARMLESS if "group_size" in self.settings else (*HARMLESS, "group_size")  # it follows accumulate
        changed = [key for key in now if now[key] not in (before[key], stored[key]) and key not in free]
        self._refuse_if(bool(changed), [f"{key}: {stored[key]} -> {now[key]}" for key in changed])
        for key in HARMLESS:
            setattr(config, key, getattr(requested, key))
        return config

    def _refuse_if(self, differs: bool, differences: list[str]) -> None:
        opening = f"{self.run.folder} was started differently. Repeat its command to resume, or use another --out."
        require(not differs, "\n  ".join([opening, *differences]))

    def finished(self) -> bool:
        def is_finished() -> bool:
            saved = self.resumes and self.run.last_step() == self.config.steps
            return saved and tensorfile.is_sound(self.run.checkpoints()[-1])

        done = distributed.on_first(is_finished)
        if done:
            say(f"{self.run.folder} has already finished its {self.config.steps} steps.")
        return done

    def create(self) -> None:
        """Fix the run's config and data, unless an earlier start has. The caller holds the lock."""
        if not self.resumes:
            require(
                not (self.run.has_saved() if self.restarts else self.run.exists()),
                f"Another job has just started {self.run.folder}. Use another --out.",
            )
            self.run.create(configs.to_yaml(self.config), self.record)

    def validated_sources(self) -> list[Source]:
        return [ZeroFilledSource(source, self.damage) for source in self.sources]


def shape_model(config: Any, settings: configs.Settings, request: RunRequest[Any]) -> Values:
    """With --weights the architecture comes from them, and so do the input size and scaling unless they are set.

    Without, and for other projects' weights, which saw other images, those follow the data.
    """
    start = request.start and request.start.description
    if start:
        size = config.model.image_size if "model.image_size" in settings else start.backbone.image_size
        config.model = configs.restore(type(config.model), asdict(start.backbone) | {"image_size": size})
    if start and start.sources:
        if "data.normalize" not in settings:
            config.data.normalize = start.normalize
        return {}
    size = config.model.image_size if "model.image_size" in settings else None
    patch_size = config.model.patch_size if start or "model.patch_size" in settings else None
    shape = adaptive.input_shape(request.sources, config.max_image_size, size, patch_size, config.data.fit == "pad")
    return adapt(config, settings, {key: value for key, value in shape.items() if not (start and "patch" in key)})


def adapt(config: TrainingConfig, settings: configs.Settings, values: Values) -> Values:
    """Set those `values` that no preset, file or pair has, and return them."""
    unset = {key: value for key, value in values.items() if config.adapt and key not in settings}
    for key, value in unset.items():
        section, _, name = key.rpartition(".")
        setattr(getattr(config, section) if section else config, name, value)
    return unset


def _as_typed(value: Any) -> str:
    return ",".join(map(_as_typed, value)) if isinstance(value, tuple) else f"{value:g}"


def batch_layout(config: TrainingConfig) -> distributed.BatchLayout:
    return distributed.BatchLayout(
        config.batch_size, config.group_size or 1, config.accumulate, distributed.world_size(), distributed.rank()
    )


def announce(config: Any, sources: Sequence[Source], shares: np.ndarray, sizes: Sequence[int]) -> None:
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
