"""The model card of an export: its data, recipe, preprocessing, channels and measured scores."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from textwrap import indent
from typing import Any

from icvit import __version__
from icvit.exporting import to_onnx
from icvit.exporting.card_code import card_code
from icvit.runs.run import Run
from icvit.targets.measures import headlines, title, written
from icvit.weights.description import Description
from icvit.weights.store import Weights

SCALINGS = {
    "levels": "Clip hot pixels, centre each plane, and divide it by the geometric mean of its standard deviation and "
    "its root mean square. Its levels say how bright it was, against its channel's training statistics.",
    "exposure": "Multiply each plane so that its root mean square is its channel's, sqrt(mean² + std²). Z-score it "
    "with that channel's mean and standard deviation over the training pixels.",
    "dataset": "Z-score each plane with its channel's mean and standard deviation over the training pixels.",
    "per-image": "Z-score each plane with its own mean and standard deviation.",
}


def model_card(weights: Weights, library: str, usage: str, scores: Sequence[dict[str, Any]]) -> str:
    """Markdown, with the front matter of the Hugging Face Hub. `usage` is the code that loads it in that `library`."""
    description, vit = weights.description, weights.description.backbone
    target = description.target()
    task = "image-segmentation" if target.per_pixel else "image-classification"
    task = task if description.finetuned and target.truth_noun == "class" else "image-feature-extraction"
    kind = description.kind()
    parameters = sum(tensor.numel() for tensor in weights.tensors.values())
    sections = [
        f"---\nlibrary_name: {library}\npipeline_tag: {task}\ntags: [icvit, multi-channel]\n---",
        f"# {kind[0].upper()}{kind[1:]} for multi-channel images",
        f"{parameters / 1e6:.1f}M parameters: {vit.width} wide, {vit.depth} deep, {vit.heads} heads, "
        f"{vit.patch_size} px patches. Exported by icvit {__version__}, with the fingerprint `{weights.fingerprint}`. "
        "The terms of its training data, and of any weights that it started from, may limit its use.",
        "## Use",
        "`FOLDER` is this folder, and `raw` is a NumPy array (B, C, H, W) in stored units"
        + (f", with the channels of {_text(description.sources[0].name)}." if description.sources else "."),
        f"```python\n{card_code(description, library, usage)}\n```",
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


def _preprocessing(description: Description) -> str:
    alone = description.finetuned is None and description.backbone.in_channels == 1
    side, rest = ("long", "pad the other with zeros") if description.fit == "pad" else ("short", "take the centre")
    size = description.backbone.image_size
    geometry = f"Then resize the {side} side to {size} px (bicubic, antialiased) and {rest}."
    if spans := [f"{source.span} px for {_text(source.name)}" for source in description.sources if source.span]:
        geometry = f"Centre the image on a square of zeros ({', '.join(spans)}), and resize that to {size} px."
    if description.target().per_pixel:
        geometry = (
            f"Never resize: the model takes windows of {size} x {size} px, and gives logits for each pixel. "
            "`icvit predict` overlaps them by a quarter and blends their logits."
        )
    alone_note = " The model sees one channel at a time." if alone else ""
    return f"{SCALINGS[description.normalize]} Missing pixels become 0. {geometry}{alone_note}"


def _data(description: Description, library: str) -> list[str]:
    sections, noun = [], description.target().outputs_noun
    for number, source in enumerate(description.sources):
        graph = f" Its graph is `{to_onnx.file_name(number)}`." if library == "onnx" and description.finetuned else ""
        classes = f" Its {noun}, in the order of the logits: {', '.join(map(_text, source.classes))}."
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
    measures = list(dict.fromkeys(name for score in scores for name in headlines(score)))
    rows = [
        (
            *(score[key] for key in ("protocol", "source", "split")),
            ", ".join(score["channels"]),
            *(written(name, score.get(name)) for name in measures),
            score["changed_settings"] or "default",
        )
        for score in scores
    ]
    if not rows:
        return "None were measured for these weights. Run `icvit eval` on them, then export again."
    return _table(
        ["Protocol", "Data", "Split", "Channels", *(title(name, heading=True) for name in measures), "Settings"], rows
    )


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [titles, ["---"] * len(titles), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(value: object) -> str:
    """On one line, and with no meaning to Markdown or HTML."""
    special = r"[\\`*\[\]<>|&#~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=/)"
    return re.sub(special, r"\\\g<0>", " ".join(str(value).split()))
