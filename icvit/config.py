"""Presets, YAML files and `key=value` pairs, merged into a typed dataclass. OmegaConf stays in this module."""

import dataclasses
import functools
import math
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from icvit.errors import UserError, first_line, require, suggest

Config = TypeVar("Config")
Settings = dict[str, Any]  # dotted key -> the text that was typed, or a list or mapping of such

PRESETS = Path(str(files("icvit") / "presets"))
RIVALS = ("steps", "epochs", "minutes")  # the last one given wins
COMMAND_SECTIONS = ("pretrain", "finetune", "eval")  # in a file, they apply only to the schema with that `section`
NULLS = ("null", "Null", "NULL", "None", "~", "")
FLAGS = {"yes": "true", "on": "true", "1": "true", "no": "false", "off": "false", "0": "false"}
MAX_FILE_BYTES = 1_000_000


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def load(schema: type[Config], words: Sequence[str] = ()) -> Config:
    """The config that command-line words describe."""
    return build(schema, gather(schema, words))


def gather(schema: type, words: Sequence[str]) -> Settings:
    """What the words set: presets and files from left to right, then the `key=value` pairs."""
    # pathlib would raise for a list that is longer than a file's name may be.
    pairs = [word for word in words if "=" in word and not os.path.isfile(word)]  # noqa: PTH113
    entries = [entry for word in words if word not in pairs for entry in _file_entries(schema, _locate(word, Path()))]
    for pair in pairs:
        key, text = pair.split("=", 1)
        value = _parse(text, pair) if text.lstrip().startswith(("[", "{")) else text
        entries += _entries(schema, {key.strip(): value}, pair)
    settings: Settings = {}
    for key, value in entries:
        if key in RIVALS and value not in NULLS:
            settings |= dict.fromkeys(RIVALS, "null")
        settings[key] = value
    return settings


def peek(section: str, names: Iterable[str], words: Sequence[str]) -> Settings:
    """What the words set under these top-level `names`, before the schema is known."""
    known = [(name, dict[str, str]) for name in names]
    return gather(dataclasses.make_dataclass("Peek", known, namespace={"section": section, "lax": True}), words)


def build(schema: type[Config], settings: Settings) -> Config:
    config = OmegaConf.structured(schema)
    for key, text in settings.items():
        try:
            OmegaConf.update(config, key, _prepare(text, _field_type(schema, key)), merge=False)
        except (OmegaConfBaseException, ValueError) as error:
            raise UserError(f"{key}={text} is not valid: {first_line(error)}") from error
    return typing.cast(Config, OmegaConf.to_object(config))


def restore(schema: type[Config], values: Mapping[str, Any]) -> Config:
    """The inverse of `dataclasses.asdict`, for configs stored inside other files."""
    return build(schema, dict(_entries(schema, values, "stored settings")))


def to_yaml(config: Any) -> str:
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, default_flow_style=None, allow_unicode=True)


def flatten(config: Any) -> dict[str, Any]:
    """Dotted key -> value."""
    return dict(_entries(type(config), dataclasses.asdict(config), "config"))


def _locate(word: str, folder: Path) -> Path:
    if word in preset_names():
        return PRESETS / f"{word}.yaml"
    if (folder / word).is_file():
        return folder / word
    require(not word.lower().endswith((".yaml", ".yml")), f"{folder / word} does not exist. Check the path.")
    raise UserError(f"'{word}' is not a preset, a YAML file or a key=value pair. {suggest(word, preset_names())}")


def _file_entries(schema: type, path: Path, parents: tuple[Path, ...] = ()) -> Iterator[tuple[str, Any]]:
    """A file's settings, after those of the presets and files that its `presets` list names."""
    require(path.resolve() not in parents, f"{path} includes itself through `presets`. Remove that entry.")
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} is over 1 MB, too large for a config. Check the path.")
    content = _parse(path.read_bytes(), str(path)) or {}
    require(isinstance(content, dict), f"{path} must hold `key: value` lines.")
    included = content.pop("presets", [])
    for word in included.split() if isinstance(included, str) else included:
        yield from _file_entries(schema, _locate(str(word), path.parent), (*parents, path.resolve()))
    sections = {name: content.pop(name) for name in COMMAND_SECTIONS if name in content}
    section = getattr(schema, "section", "")
    if section == "eval" and path.parent == PRESETS:  # what a preset says about training is no mistake there
        content = {name: value for name, value in content.items() if name in _hints(schema)}
    for settings in (content, sections.get(section, {})):
        require(isinstance(settings, dict), f"{path}: {', '.join(sections)} must hold `key: value` lines.")
        yield from _entries(schema, settings, str(path))


class _TextLoader(yaml.BaseLoader):
    """Keeps every value as text, so that only the field's type decides what `007`, `no` or `12:30:00` means."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{origin}, line {line}, is not valid YAML: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from error


def _entries(schema: type, values: Mapping[str, Any], origin: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = prefix + name
        try:
            is_section = dataclasses.is_dataclass(_field_type(schema, key))
        except KeyError:
            if getattr(schema, "lax", False):
                continue
            raise UserError(f"{origin}: this command has no setting '{key}'. {_suggest_key(schema, key)}") from None
        if is_section:
            if not isinstance(value, Mapping):
                raise UserError(f"{origin}: '{key}' is a section, not a value. {_suggest_key(schema, key + '.')}")
            yield from _entries(schema, value, origin, key + ".")
        else:
            yield key, value


def _suggest_key(schema: type, key: str) -> str:
    known = list(flatten(schema()))
    same_name = [other for other in known if other.endswith("." + key.rpartition(".")[2])]
    return f"Did you mean {' or '.join(same_name)}?" if same_name else suggest(key, known)


_hints: Callable[[Any], dict[str, Any]] = functools.cache(functools.partial(typing.get_type_hints, include_extras=True))


def _field_type(schema: Any, key: str) -> Any:
    if typing.get_origin(schema) is dict:
        return typing.get_args(schema)[1]
    name, _, rest = key.partition(".")
    kind = (_hints(schema) if dataclasses.is_dataclass(schema) else {})[name]
    return _field_type(kind, rest) if rest else kind


def _prepare(value: Any, kind: Any) -> Any:
    """Closes the gaps in OmegaConf's conversions: null, `1e4` steps, NaN, `2` as a flag, `${...}` look-ups."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        if not arguments[1].holds(value := _prepare(value, arguments[0])):
            raise ValueError(f"it must be {arguments[1].wording}.")
        return value
    if origin in (types.UnionType, typing.Union):
        return None if value is None or value in NULLS else _prepare(value, arguments[0])
    if origin in (list, tuple):
        items = [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value
        return [_prepare(item, arguments[0]) for item in _expect(items, (list, tuple), "a list")]
    if origin is dict:
        return {name: _prepare(item, arguments[1]) for name, item in _expect(value, (dict,), "a mapping").items()}
    text = str(_expect(value, (str, int, float), "a single value"))
    if kind in (int, float):
        number = float(text)
        if not math.isfinite(number) or (kind is int and not number.is_integer()):
            raise ValueError(f"expected a {'whole' if kind is int else 'finite'} number")
        return int(text) if kind is int and text.isdigit() else kind(number)
    if kind is bool or origin is typing.Literal:
        choices = ("true", "false") if kind is bool else arguments
        text = FLAGS.get(text.lower(), text.lower()) if "true" in choices else text
        if text not in choices:
            raise ValueError(f"choose from {', '.join(choices)}")
    if text == "???":
        raise ValueError("it needs a value")
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _expect(value: Any, kinds: tuple[type, ...], description: str) -> Any:
    if not isinstance(value, kinds):
        raise ValueError(f"expected {description}")
    return value
