"""`icvit pretrain` and `icvit finetune`. `settings` are presets, YAML files and `key=value` pairs."""

from pathlib import Path
from typing import Any

import torch

from icvit import distributed, hardware
from icvit.console import hushed
from icvit.files import Addresses
from icvit.methods.choice import choose_method
from icvit.training.request import RunRequest
from icvit.training.train import train


def pretrain(*settings: str, data: Addresses, out: str | Path, weights: str | Path | None = None) -> Path:
    """Start or resume the pretraining run in `out`."""
    return _run("pretrain", *settings, data=data, out=out, weights=weights)


def finetune(*settings: str, data: Addresses, out: str | Path, weights: str | Path | None = None) -> Path:
    """Start or resume the finetuning run in `out`."""
    return _run("finetune", *settings, data=data, out=out, weights=weights)


def open_run(
    command: str, *settings: str, data: Addresses, out: str | Path, weights: str | Path | None = None
) -> RunRequest[Any]:
    """Resolve the settings, data and weights of a new or resumed run. Nothing is written."""
    return RunRequest(choose_method(command, settings, out, bool(weights)), settings, data, out, weights)


def dry_run(command: str, *settings: str, **arguments: Any) -> RunRequest[Any]:
    """Raise the mistakes that the command would, without training or writing."""
    request = open_run(command, *settings, **arguments)
    with hushed():
        request.build(torch.device("cpu"))
    return request


def _run(command: str, *settings: str, **arguments: Any) -> Path:
    device = hardware.pick_device()
    with distributed.process_group(device):
        request = open_run(command, *settings, **arguments)
        if not request.finished():
            train(request, device)
    return request.run.folder
