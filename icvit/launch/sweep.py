"""One command, and the commands that a sweep makes of it."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from icvit.errors import require
from icvit.reporting.comparison import is_result_file

INPUTS = ("weights", "data")  # options that can be swept, as settings can
MAX_NAME = 48  # characters of a value that go into the name of its output
MAX_JOBS = 1000  # Slurm's default limit on an array


@dataclass(frozen=True)
class Command:
    name: str
    arguments: dict[str, Any]  # as the command line parsed them
    label: str = ""  # its place in a sweep

    def changed(self, **arguments: Any) -> "Command":
        return replace(self, arguments=self.arguments | arguments)

    def values(self, option: str) -> list[str]:
        """Of an option that some commands take once, and others several times."""
        given = self.arguments.get(option) or ()
        return [given] if isinstance(given, str) else list(given)


def expand(command: Command, sweeps: Sequence[str]) -> list[Command]:
    """A command for each combination of the `key=a,b,c` lists, each with an output of its own."""
    if not sweeps:
        return [command]
    axes = [_parse(sweep) for sweep in sweeps]
    require(len({axis[0][0] for axis in axes}) == len(axes), "--sweep names a key twice. Join its values in one list.")
    points = list(itertools.islice(itertools.product(*axes), MAX_JOBS + 1))
    require(len(points) <= MAX_JOBS, f"--sweep gives more than {MAX_JOBS} jobs. Launch them in parts.")
    commands = [_at(command, point) for point in points]
    label, count = Counter(each.label for each in commands).most_common(1)[0]
    require(count == 1, f"--sweep gives {count} jobs the name {label}. Remove the repeated value.")
    return commands


def _parse(sweep: str) -> list[tuple[str, str]]:
    key, _, text = sweep.partition("=")
    values = [value.strip() for value in re.split(r",(?![^\[\]{}]*[\]}])", text)]  # commas outside brackets
    require(key.strip() and all(values), f"--sweep {sweep} needs the form key=a,b,c.")
    return [(key.strip(), value) for value in values]


def _at(command: Command, point: Sequence[tuple[str, str]]) -> Command:
    for key, value in point:
        if key in INPUTS:
            command = command.changed(**{key: (value,) if isinstance(command.arguments[key], tuple) else value})
        else:
            words = value.split("+") if key == "preset" else [f"{key}={value}"]
            command = command.changed(settings=(*command.arguments["settings"], *words))
    names = [f"{key}-{value.strip('[]{}/')[-MAX_NAME:]}" for key, value in point]
    label = re.sub(r"[^\w.+-]+", "-", "_".join(names))
    if command.arguments.get("out"):
        out = Path(command.arguments["out"])
        is_file = out.suffix if command.name in ("embed", "predict") else command.name == "eval" and is_result_file(out)
        command = command.changed(out=str(out.with_stem(f"{out.stem}_{label}") if is_file else out / label))
    return replace(command, label=label)
