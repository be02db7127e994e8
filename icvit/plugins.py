"""Finding methods, targets, encoders and readers. Each is a subclass with a `name`, and no list has to name it."""

import functools
import importlib
import os
import pkgutil
from typing import Any, TypeVar

from icvit.errors import UserError, require, suggest

VARIABLE = "ICVIT_PLUGINS"  # the user's own modules, separated by commas
Kind = TypeVar("Kind")


@functools.cache
def implementations(base: type) -> dict[str, Any]:
    """By name: the subclasses in the package of `base`, and in the user's modules."""
    package = importlib.import_module(base.__module__.rpartition(".")[0])
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(f"{module.name}.method" if module.ispkg else module.name)
    for name in os.environ.get(VARIABLE, "").replace(",", " ").split():
        try:
            importlib.import_module(name)
        except (ImportError, TypeError) as error:  # the second is for a path in the place of a name
            raise UserError(f"{VARIABLE} names the module {name}, which cannot be imported ({error}).") from error
    found: dict[str, Any] = {}
    for kind in (kind for kind in _subclasses(base) if "name" in vars(kind)):
        other = found.setdefault(kind.name, kind)
        require(other is kind, f"{other.__module__} and {kind.__module__} both define '{kind.name}'. Rename yours.")
    return found


def choose(choices: dict[str, Kind], name: str, setting: str) -> Kind:
    if name not in choices:
        raise UserError(f"{setting}={name} is unknown. {suggest(name, choices)} Your own must be in {VARIABLE}.")
    return choices[name]


def _subclasses(base: Any) -> list[Any]:
    return [kind for child in base.__subclasses__() for kind in (child, *_subclasses(child))]
