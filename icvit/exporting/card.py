"""The model card of an export: its data, recipe, preprocessing, channels and measured scores."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from textwrap import indent
from typing import Any

from icvit import __version__
from icvit.exporting import to_onnx
from icvit.training.run import Run
from icvit.weights.description import Description
from icvit.weights.sidecar import SIDECAR
from icvit.weights.store import Weights

PER_IMAGE = 'stats="per-image"'
BY_DATASET = f"""\
channels = json.loads(pathlib.Path(FOLDER, "{SIDECAR}").read_bytes())["description"]["sources"][0]["channels"]
mean, std = (numpy.array([channel[key] for channel in channels])[:, None, None] for key in ("mean", "std"))"""
BY_IMAGE = "mean, std = raw.mean(axis=(2, 3), keepdims=True), raw.std(axis=(2, 3), keepdims=True)"
BY_OWN_DATA = "mean, std = raw.mean(axis=(0, 2, 3), keepdims=True), raw.std(axis=(0, 2, 3), keepdims=True)"
EQUAL_EXPOSURE = """\
own = numpy.sqrt(numpy.square(raw, dtype=float).mean(axis=(2, 3), keepdims=True))
raw = raw * numpy.hypot(mean, std) / numpy.where(own > 0, own, 1)"""
SCALE = "images = ((raw - mean) / numpy.where(std > 0, std, 1)).astype(numpy.float32)"


def model_card(weights: Weights, library: str, usage: str, scores: Sequence[dict[str, Any]]) -> str:
    """Markdown, with the front matter of the Hugging Face Hub. `usage` is the code that loads it in that `library`."""
    description, vit = weights.description, weights.description.backbone
    task = "image-classification" if description.finetuned else "image-feature-extraction"
    kind = description.kind()
    parameters = sum(tensor.numel() for tensor in weights.tensors.values())
    sections = [
        f"---\nlibrary_name: {library}\npipeline_tag: {task}\ntags: [icvit, multi-channel]\n---",
        f"# {kind[0].upper()}{kind[1:]} for multi-channel images",
        f"{parameters / 1e6:.1f}M parameters: {vit.width} wide, {vit.depth} deep, {vit.heads} heads, "
        f"{vit.patch_size} px patches. Exported by icvit {__version__}, with the fingerprint `{weights.fingerprint}`. "
        "The terms of its training data, and of any weights that it started from, may limit its use.",
        "## Use",
        f"`FOLDER` is this folder, and `raw` is a NumPy array (B, C, {vit.image_size}, {vit.image_size}) in stored "
        "units" + (f", with the channels of {_text(description.sources[0].name)}." if description.sources else "."),
        f"```python\n{_code(description, library, usage)}\n```",
        "## Preprocessing",
        _preprocessing(description),
        "## Data",
        *_data(description, library),
        "## Recipe",
        *_recipe(weights),
        "## Measured scores",
        _scores(scores),
    ]
    return "\n\n".join(sections) + "\n"


def _code(description: Description, library: str, usage: str) -> str:
    if library == "icvit":
        return usage.format(choice=f"source={description.sources[0].name!r}" if description.sources else PER_IMAGE)
    vit = description.backbone
    moments = BY_IMAGE if description.normalize == "per-image" else BY_DATASET if description.sources else BY_OWN_DATA
    moments += f"\n{EQUAL_EXPOSURE}" if description.normalize == "exposure" else ""
    planes = f"planes = images.reshape(-1, {vit.in_channels}, {vit.image_size}, {vit.image_size})"
    lines = ["import json, numpy, pathlib", "", moments, SCALE, *([] if description.finetuned else [planes])]
    return "\n".join([*lines, "", usage])


def _preprocessing(description: Description) -> str:
    by = "each image's own" if description.normalize == "per-image" else "that channel's, over the training pixels"
    alone = description.finetuned is None and description.backbone.in_channels == 1
    exposure = "Multiply each plane so that its root mean square is its channel's, sqrt(mean² + std²). "
    return (exposure if description.normalize == "exposure" else "") + (
        f"Z-score each channel, with a mean and standard deviation that are {by}. Do not clip; missing pixels become "
        f"0. Then resize the short side to {description.backbone.image_size} px (bicubic, antialiased) and take the "
        "centre." + (" The model sees one channel at a time: join the channels' features yourself." if alone else "")
    )


def _data(description: Description, library: str) -> list[str]:
    sections = []
    for number, source in enumerate(description.sources):
        graph = f" Its graph is `{to_onnx.file_name(number)}`." if library == "onnx" and description.finetuned else ""
        classes = f" Classes, in the order of the logits: {', '.join(map(_text, source.classes))}."
        rows = [(c.name, *(f"{value:.6g}" for value in (c.mean, c.std, c.min, c.max))) for c in source.channels]
        sections += [
            f"### {_text(source.name)}",
            f"{source.samples:,} training images of {_text(source.dtype)}.{classes if source.classes else ''}{graph}",
            _table(["Channel", "Mean", "Standard deviation", "Least", "Greatest"], rows),
        ]
    return sections or ["These weights come from another project, and do not record their training data."]


def _recipe(weights: Weights) -> list[str]:
    recipe = weights.description.recipe | ({} if weights.step is None else {"saved at step": weights.step})
    sections = [_table(["Setting", "Value"], recipe.items())]
    if (run := Run(Path(weights.address).expanduser())).exists():
        sections += ["The run's settings in full:", indent(run.config_file.read_text("utf-8").rstrip(), "    ")]
    return sections


def _scores(scores: Sequence[dict[str, Any]]) -> str:
    rows = [
        (
            *(score[key] for key in ("protocol", "source", "split")),
            ", ".join(score["channels"]),
            *(f"{score[key]:.1%}" for key in ("accuracy", "macro_f1")),
            score["changed_settings"] or "default",
        )
        for score in scores
    ]
    if not rows:
        return "None were measured for these weights. Run `icvit eval` on them, then export again."
    return _table(["Protocol", "Data", "Split", "Channels", "Accuracy", "Macro F1", "Settings"], rows)


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [titles, ["---"] * len(titles), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(value: object) -> str:
    """On one line, and with no meaning to Markdown or HTML."""
    special = r"[\\`*\[\]<>|&#~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=/)"
    return re.sub(special, r"\\\g<0>", " ".join(str(value).split()))
