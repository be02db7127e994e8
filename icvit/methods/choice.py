"""Which method a training command means."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from icvit import config as configs
from icvit import plugins
from icvit.methods.base import Method
from icvit.runs.run import Run
from icvit.training.request import DEFAULT_METHODS

QUICKEST = "coding-rate"  # from scratch on small images; see docs/results.md


def choose_method(command: str, words: Sequence[str], out: str | Path, continued: bool) -> type[Method[Any]]:
    """The one that the presets, files and pairs name. A `continued` run starts from weights."""
    methods = {name: kind for name, kind in plugins.implementations(Method).items() if kind.schema.section == command}
    default = DEFAULT_METHODS[command]
    name = str(configs.peek(command, ["method"], words).get("method") or default)
    if name == "auto" and QUICKEST in methods:
        its_own, the_defaults = ({field.name for field in fields(methods[each].schema)} for each in (QUICKEST, default))
        run = Run(Path(out).expanduser())
        older = run.exists() and "method" not in run.record()["settings"]  # `tiny` once named none
        name = default if continued or older or configs.peek(command, the_defaults - its_own, words) else QUICKEST
    return plugins.choose(methods, name, "method")
