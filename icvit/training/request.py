"""Opening a run, new or resumed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
import yaml

from icvit import config as configs
from icvit import distributed, tensorfile
from icvit.console import say
from icvit.data.damage import DamageLog, ZeroFilledSource
from icvit.data.shards import Source
from icvit.errors import require
from icvit.files import Addresses, write_text
from icvit.packing.sources import open_sources
from icvit.runs.run import Run
from icvit.runs.status import Status
from icvit.training.sinks import require_installed
from icvit.weights.store import load_weights

if TYPE_CHECKING:
    from icvit.methods.base import Method
    from icvit.methods.config import MethodConfig

Config = TypeVar("Config", bound="MethodConfig")

DEFAULT_METHODS = {"pretrain": "dino", "finetune": "supervised"}

# These change how a run goes, not what it learns, so they may differ when it resumes.
HARMLESS = (
    *("workers", "compile", "cuda_graph", "attention", "accumulate", "parallel", "recompute"),
    *("log_every", "sinks", "checkpoint_every", "checkpoint_minutes", "max_damaged"),
)

# Settings that older runs do not have in their config.yaml, each with the value that those runs used.
ADDED = {"data.fit": "crop"}


class RunRequest(Generic[Config]):
    """A training command, and the run folder that it starts or resumes. Opening it writes nothing there."""

    def __init__(
        self,
        method: "type[Method[Config]]",
        words: Sequence[str],
        data: Addresses,
        out: str | Path,
        weights: str | Path | None,
    ) -> None:
        self.method, schema = method, method.schema
        self.settings, self.run = configs.gather(schema, words), Run(Path(out).expanduser())
        if "method" in self.settings:
            self.settings["method"] = method.name  # in place of auto
        requested = configs.build(schema, self.settings)  # a typo should not wait for the data to be packed
        require_installed(requested.sinks)
        self.restarts = starts_afresh(self.run)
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
        adapted = method.resolve(requested, self.settings, self)
        got = configs.flatten(requested)
        if overruled := [
            f"{key}={got[key]}" for key in self.settings if key.startswith("model.") and asked[key] != got[key]
        ]:
            say(f"The weights or the data decide these settings: {', '.join(overruled)}")
        self.config = self._saved_config(requested) if self.resumes else requested
        self.adapted, self.timed = adapted, False
        if not (self.resumes or self.config.minutes):
            self.announce()
        self.damage = DamageLog(self.run.damage_folder, self.config.max_damaged)

    def announce(self) -> None:
        if self.adapted:
            shown = (f"{key}={_as_typed(value)}" for key, value in sorted(self.adapted.items()))
            say(f"Chosen for this data and budget: {' '.join(shown)}")

    def set_steps(self, steps: int) -> None:
        """In place of `minutes`. The run's config.yaml will have them, so a resume needs no clock."""
        split = {key: str(getattr(self.config, key)) for key in ("accumulate", "recompute", "group_size")}
        settings = self.settings | split | {"steps": str(steps), "minutes": "null"}
        self.config, self.timed = configs.build(self.method.schema, settings), True
        self.adapted = self.method.resolve(self.config, settings, self) | {"steps": steps}

    def _heads(self, requested: Any) -> int | None:
        """For a checkpoint that does not state them: as the run was started, or as the settings say."""
        if self.resumes:
            return int(yaml.safe_load(self.run.config_file.read_bytes())["model"]["heads"])
        alone = "model.heads" in self.settings and "model.width" not in self.settings  # a preset is of another model
        return requested.model.heads if alone else None

    def _saved_config(self, requested: Config) -> Config:
        saved, schema = self.run.record(), type(requested)
        for key, what in (("job", "command"), ("data", "data"), ("weights", "--weights")):
            self._refuse_if(saved[key] != self.record[key], [f"{what}: {saved[key]} -> {self.record[key]}"])
        method = yaml.safe_load(self.run.config_file.read_bytes()).get("method") or DEFAULT_METHODS[schema.section]
        self._refuse_if(method != requested.method, [f"method: {method} -> {requested.method}"])
        # Both commands are read with today's defaults, so that only what the user changed shows.
        original = configs.build(schema, saved["settings"])
        config = configs.build(schema, ADDED | configs.gather(schema, [str(self.run.config_file)]))
        self.method.resolve(original, saved["settings"], self)
        before, stored, now = configs.flatten(original), configs.flatten(config), configs.flatten(requested)
        free = HARMLESS if "group_size" in self.settings else (*HARMLESS, "group_size")  # it follows accumulate
        changed = [key for key in now if now[key] not in (before[key], stored[key]) and key not in free]
        self._refuse_if(bool(changed), [f"{key}: {stored[key]} -> {now[key]}" for key in changed])
        for key in HARMLESS:
            setattr(config, key, getattr(requested, key))
        return requested if config.minutes else config  # a launch has made the run, and nothing has been timed yet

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
        elif self.timed:
            require(not self.run.has_saved(), f"Another job has just started {self.run.folder}. Run this again.")
            write_text(self.run.config_file, configs.to_yaml(self.config))

    def build(self, device: torch.device, **changes: Any) -> "Method[Config]":
        """With `changes` to the config, if given."""
        config = replace(self.config, **changes) if changes else self.config
        return self.method(config, self.sources, self.start, device, self.first_release)

    def validated_sources(self) -> list[Source]:
        return [ZeroFilledSource(source, self.damage) for source in self.sources]


def starts_afresh(run: Run) -> bool:
    """A run that ended badly before its first checkpoint may start differently. Every process must ask."""
    return distributed.on_first(
        lambda: run.exists() and not run.has_saved() and Status(run).state() in ("failed", "killed")
    )


def _as_typed(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_as_typed, value))
    return f"{value:g}" if isinstance(value, float) else str(value)
