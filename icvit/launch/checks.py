"""Checking a command before it is queued."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from icvit import config as configs
from icvit.commands import embed, evaluate, predict
from icvit.commands.train import dry_run
from icvit.distributed import BatchLayout
from icvit.errors import require
from icvit.evaluation.config import EvalConfig
from icvit.files import require_writable
from icvit.inference.config import EmbedConfig, PredictConfig
from icvit.inference.opening import NamedEncoder, load_all
from icvit.launch.sweep import Command
from icvit.packing.sources import open_sources
from icvit.runs.status import Status
from icvit.training.request import DEFAULT_METHODS, RunRequest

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
    config = configs.build(schema, settings)
    channels = arguments["channels"]
    if command.name == "embed":
        out = Path(arguments["out"]).expanduser()
        embed.prepare(
            arguments["settings"], cpu, arguments["weights"], arguments["data"], out, channels, arguments["overwrite"]
        )
    elif command.name == "predict":
        rest: dict[str, Any] = arguments | {"out": Path(arguments["out"]).expanduser()}
        predict.prepare(rest.pop("settings"), cpu, **rest)
    else:
        assert isinstance(config, EvalConfig)
        _check_eval(arguments, config)
    return Checked(command, settings)


def _check_eval(arguments: dict[str, Any], config: EvalConfig) -> None:
    encoders, tables = list(map(NamedEncoder, arguments["weights"])), arguments["features"]
    require(encoders or tables, "eval needs --weights. Give a run or an export.")
    for table in tables:
        require(Path(table).expanduser().exists(), f"--features {table} does not exist. Check its name.")
    if (protocol := arguments["protocol"]) != "chammi":
        rest = {name: arguments[name] for name in ("split", "channels", "out", "overwrite")}
        evaluate.check(protocol, config, encoders, tables, **rest)
    elif tables:  # those come with a benchmark's own folder, and not with shards
        return
    sources = open_sources(arguments["data"])
    for named in load_all(encoders):
        own = named.configure(EvalConfig, arguments["settings"])
        for source in sources:
            named.open(source, arguments["channels"], own, torch.device("cpu"), self_contained=True)
