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
    from icvit.errors import UserError as UserError
    from icvit.jobs.chammi import evaluate_chammi as evaluate_chammi
    from icvit.jobs.demo import demo as demo
    from icvit.jobs.embed import embed as embed
    from icvit.jobs.evaluate import evaluate as evaluate
    from icvit.jobs.export import export as export
    from icvit.jobs.finetune import finetune as finetune
    from icvit.jobs.inspect import inspect as inspect
    from icvit.jobs.pretrain import pretrain as pretrain
    from icvit.jobs.report import report as report
    from icvit.jobs.shards import shards as shards

__version__ = "0.1.0"

_JOBS = ("demo", "shards", "inspect", "pretrain", "finetune", "export", "embed", "evaluate", "report")
_HOMES = {
    "load": "api.model",
    "Model": "api.model",
    "ShardDataset": "api.dataset",
    "Embedder": "api.transformer",
    "UserError": "errors",
    "evaluate_chammi": "jobs.chammi",
    **{job: f"jobs.{job}" for job in _JOBS},
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'icvit' has no attribute '{name}'")
    return getattr(importlib.import_module(f"icvit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
