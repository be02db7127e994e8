"""Checking a command before it is queued."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from icvit import config as configs
from icvit.commands import embed, predict
from icvit.commands.train import dry_run
from icvit.distributed import BatchLayout
from icvit.errors import require
from icvit.evaluation.config import EvalConfig
from icvit.inference.config import EmbedConfig, PredictConfig
from icvit.inference.opening import NamedEncoder, load_all
from icvit.launch.sweep import Command
from icvit.methods.base import DEFAULT_METHODS
from icvit.packing.sources import open_sources
from icvit.runs.status import Status
from icvit.training.request import RunRequest

TRAINING = tuple(DEFAULT_METHODS)
SCORING = {"embed": EmbedConfig, "predict": PredictConfig, "eval": EvalConfig}


@dataclass
class Checked:
    command: Command
    settings: configs.Settings  # what its presets, files and pairs say now
    training: RunRequest[Any] | None = None

    def finished(self) -> bool:
        return self.training is not None and self.training.finished()


def check(command: Command, processes: int) -> Checked:
    if out := command.arguments.get("out"):
        require_writable(Path(out).expanduser())
    return _check_training(command, processes) if command.name in TRAINING else _check_scoring(command)


def require_writable(path: Path) -> None:
    folder = next(parent for parent in (path, *path.absolute().parents) if parent.is_dir())
    blocker = next((parent for parent in path.absolute().parents if parent.is_file()), None)
    require(blocker is None, f"Cannot write {path}: {blocker} is a file. Choose another place.")
    require(os.access(folder, os.W_OK), f"Cannot write {path}: no permission in {folder}. Choose another place.")


def _check_training(command: Command, processes: int) -> Checked:
    arguments = dict(command.arguments)
    request = dry_run(command.name, *arguments.pop("settings"), **arguments)
    config, request.start = request.config, None  # a sweep must not hold a copy of the weights for every job
    BatchLayout(config.batch_size, config.group_size or 1, config.accumulate, processes)
    Status(request.run).require_idle()
    return Checked(command, request.settings, request)


def _check_scoring(command: Command) -> Checked:
    schema, arguments, cpu = SCORING[command.name], command.arguments, torch.device("cpu")
    settings = configs.gather(schema, arguments["settings"])
    configs.build(schema, settings)
    channels = arguments["channels"]
    if command.name == "embed":
        out = Path(arguments["out"]).expanduser()
        embed.prepare(
            arguments["settings"], cpu, arguments["weights"], arguments["data"], out, channels, arguments["overwrite"]
        )
    elif command.name == "predict":
        rest: dict[str, Any] = arguments | {"out": Path(arguments["out"]).expanduser()}
        predict.prepare(rest.pop("settings"), cpu, **rest)
    elif not arguments["features"]:  # those come with a benchmark's own folder, and not with shards
        require(arguments["weights"], "eval needs --weights. Give a run or an export.")
        sources = open_sources(arguments["data"])
        for named in load_all(list(map(NamedEncoder, arguments["weights"]))):
            for source in sources:
                named.open(source, channels, named.configure(schema, arguments["settings"]), cpu, self_contained=True)
    return Checked(command, settings)
