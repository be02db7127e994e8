"""Which method a training command means."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from icvit import config as configs
from icvit import plugins
from icvit.errors import UserError, require
from icvit.methods.base import Method
from icvit.runs.run import Run
from icvit.training.request import DEFAULT_METHODS, starts_afresh

QUICKEST = "coding-rate"  # from scratch on small images; see docs/results.md


def choose_method(command: str, words: Sequence[str], out: str | Path, continued: bool) -> type[Method[Any]]:
    """The one that the presets, files and pairs name. A `continued` run starts from weights."""
    methods = {name: kind for name, kind in plugins.implementations(Method).items() if kind.schema.section == command}
    default = DEFAULT_METHODS[command]
    name = str(configs.peek(command, ["method"], words).get("method") or default)
    if name == "auto" and QUICKEST in methods:
        its_own, the_defaults = ({field.name for field in fields(methods[each].schema)} for each in (QUICKEST, default))
        run = Run(Path(out).expanduser())
        resumes = not starts_afresh(run) and run.exists()
        older = resumes and "method" not in run.record()["settings"]  # `tiny` once named none
        name = default if continued or older or configs.peek(command, the_defaults - its_own, words) else QUICKEST
    chosen = plugins.choose(methods, name, "method")
    if _settings(chosen, words) is None:
        _refuse_settings_of_others(chosen, list(methods.values()), words)
    return chosen


def _refuse_settings_of_others(
    chosen: type[Method[Any]], methods: Sequence[type[Method[Any]]], words: Sequence[str]
) -> None:
    """Any other mistake is named when the settings are read."""
    if fitting := [kind for kind in methods if _settings(kind, words) is not None]:
        theirs = configs.flatten(fitting[0].schema()).keys() - configs.flatten(chosen.schema()).keys()
        foreign = [key for key in _settings(fitting[0], words) or () if key in theirs]
        require(
            not foreign,
            f"This run has method={chosen.name}, which does not take {', '.join(foreign)}. Give "
            f"{' or '.join(sorted(f'method={kind.name}' for kind in fitting))}, or leave out that setting or preset.",
        )


def _settings(kind: type[Method[Any]], words: Sequence[str]) -> configs.Settings | None:
    """None if the method does not have them all."""
    try:
        return configs.gather(kind.schema, words)
    except UserError:
        return None
