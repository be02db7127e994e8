"""Writes config.md from the settings' dataclasses and their comments: python docs/write_config.py"""

import dataclasses
import inspect
import json
import re
import types
import typing
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from icvit.evaluation.config import EvalConfig
from icvit.inference.config import EmbedConfig, PredictConfig
from icvit.launch.site import Site
from icvit.methods import adaptive
from icvit.methods.dino.config import PretrainConfig
from icvit.methods.dino.config import adaptive_defaults as pretraining_defaults
from icvit.methods.distill.config import DistillConfig
from icvit.methods.multiview.config import MultiViewConfig
from icvit.methods.pretraining import PretrainingConfig
from icvit.methods.simdino import SimDinoConfig
from icvit.methods.supervised.config import FinetuneConfig
from icvit.methods.supervised.config import adaptive_defaults as finetuning_defaults
from icvit.models.config import ViTConfig

PAGE = Path(__file__).with_name("config.md")
OPENING = """\
# Settings

<!-- Written by docs/write_config.py. Edit the dataclasses, then run it. -->

Presets and YAML files merge from left to right, and `key=value` pairs come last. A dotted key is a nested mapping in a
file. The defaults below are those before any preset; a run's `config.yaml` has the values that it used. Those with
a star [adapt](pretraining.md#defaults-that-adapt), and have the value shown only with `adapt=false`."""
SHAPE = adaptive.input_shape([], 0, 64, 8)
SMALL = PretrainConfig(model=ViTConfig(image_size=64))
ADAPTED = {
    "pretrain": SHAPE
    | pretraining_defaults(SMALL, 1, continued=False)
    | pretraining_defaults(SMALL, 1, continued=True),
    "finetune": SHAPE | finetuning_defaults(FinetuneConfig(), 1, pretrained=False),
}
SECTIONS = [  # title, opening, schema, and the schema whose keys it shares
    ("pretrain", "", PretrainConfig, None),
    (
        "pretrain, without a teacher",
        "For `method=coding-rate` and `method=lejepa`, beside the general ones above.\n\n",
        MultiViewConfig,
        PretrainingConfig,
    ),
    ("pretrain, SimDINO", "For `method=simdino`, where it differs from `dino`.\n\n", SimDinoConfig, PretrainConfig),
    ("pretrain, distilling", "For `method=distill`, beside the general ones.\n\n", DistillConfig, PretrainingConfig),
    ("finetune", "", FinetuneConfig, None),
    ("embed", "", EmbedConfig, None),
    ("predict", "Those of `embed`, and:\n\n", PredictConfig, EmbedConfig),
    ("eval", "Those of `embed`, and:\n\n", EvalConfig, EmbedConfig),
    ("launch", "The keys of a site file.\n\n", Site, None),
]


def page() -> str:
    parts = [OPENING]
    for title, opening, schema, shared in SECTIONS:
        listed = set(rows(shared())) if shared else set()
        table = "\n".join(row for row in rows(schema(), marked=ADAPTED.get(title, ())) if row not in listed)
        parts.append(f"## {title}\n\n{opening}| Key | Default | Type | Meaning |\n|---|---|---|---|\n{table}")
    return "\n\n".join(parts) + "\n"


def rows(config: Any, prefix: str = "", marked: Collection[str] = ()) -> Iterator[str]:
    hints = typing.get_type_hints(type(config))
    for field in dataclasses.fields(config):
        value, meaning = getattr(config, field.name), comment(type(config), field.name).replace("|", r"\|")
        if dataclasses.is_dataclass(value):
            yield f"| **{prefix}{field.name}** | | | {meaning} |"
            yield from rows(value, f"{prefix}{field.name}.", marked)
        else:
            default = f"`{json.dumps(value)}`" + ("*" if prefix + field.name in marked else "")
            yield f"| `{prefix}{field.name}` | {default} | {type_name(hints[field.name])} | {meaning} |"


def comment(schema: type, name: str) -> str:
    """The comment above the field or after it, in the nearest class that has one."""
    for owner in filter(dataclasses.is_dataclass, schema.__mro__):
        found = re.search(rf"((?:^    #.*\n)*)^    {name}: .*?(  # .*)?$", inspect.getsource(owner), re.MULTILINE)
        if found and (lines := [*found[1].splitlines(), *filter(None, [found[2]])]):
            return " ".join(line.strip().removeprefix("# ") for line in lines)
    return ""


def type_name(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(type_name, arguments))
    if origin is tuple and ... not in arguments:
        return f"{len(arguments)} of {type_name(arguments[0])}"
    if origin is not None:
        return f"mapping to {type_name(arguments[1])}" if origin is dict else f"list of {type_name(arguments[0])}"
    return "null" if kind is types.NoneType else kind.__name__


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
