"""Foundation models for multi-channel images: pretrain on single channels, finetune on all.

Each name is imported on first use, so that `import icvit` does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from icvit.api.dataset import ShardDataset as ShardDataset
    from icvit.api.model import Model as Model
    from icvit.api.model import load as load
    from icvit.api.transformer import Embedder as Embedder
    from icvit.commands.chammi import evaluate_chammi as evaluate_chammi
    from icvit.commands.demo import demo as demo
    from icvit.commands.embed import embed as embed
    from icvit.commands.evaluate import evaluate as evaluate
    from icvit.commands.export import export as export
    from icvit.commands.inspect import inspect as inspect
    from icvit.commands.report import report as report
    from icvit.commands.shards import shards as shards
    from icvit.commands.train import finetune as finetune
    from icvit.commands.train import pretrain as pretrain
    from icvit.errors import UserError as UserError

__version__ = "0.1.0"

_COMMANDS = ("demo", "shards", "inspect", "export", "embed", "evaluate", "report")
_HOMES = {
    "load": "api.model",
    "Model": "api.model",
    "ShardDataset": "api.dataset",
    "Embedder": "api.transformer",
    "UserError": "errors",
    "evaluate_chammi": "commands.chammi",
    "pretrain": "commands.train",
    "finetune": "commands.train",
    **{command: f"commands.{command}" for command in _COMMANDS},
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'icvit' has no attribute '{name}'")
    return getattr(importlib.import_module(f"icvit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
