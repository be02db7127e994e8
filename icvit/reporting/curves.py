"""Charts of the runs' metrics."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from icvit.reporting.pictures import COLOURS, Chart, Line, Scale, line_chart
from icvit.targets.measures import FRACTIONS, title

Metrics = Sequence[Mapping[str, Any]]


class Curve(NamedTuple):
    section: str
    title: str
    note: str
    scale: Scale = "free"


KNOWN = {
    "loss": Curve("Training", "Loss", "The weighted sum of all terms."),
    "lr": Curve("Training", "Learning rate", "Before layer decay."),
    "grad_norm": Curve("Training", "Gradient norm", "Before clipping."),
    "teacher_entropy": Curve(
        "Collapse signals", "Teacher entropy", "At 100% it has nothing to teach.", "whole percent"
    ),
    "prototype_use": Curve("Collapse signals", "Prototype use", "Near 0%, all images get one answer.", "whole percent"),
    "feature_rank": Curve("Collapse signals", "Feature rank", "Near 1, all features lie on a line.", "from zero"),
    "images_per_s": Curve("Throughput", "Images per second", "Over all processes.", "from zero"),
    "data_wait": Curve("Throughput", "Time waiting for data", "If it is high, raise workers.", "whole percent"),
}
SECTIONS = ("Validation", "Training", "Collapse signals", "Throughput")


def curve_charts(runs: Mapping[str, Metrics]) -> dict[str, list[Chart]]:
    """Section -> its charts. A run has one colour in all of them."""
    names = dict.fromkeys(name for rows in runs.values() for row in rows for name in row)
    sections: dict[str, list[Chart]] = {section: [] for section in SECTIONS}
    for name in sorted(names, key=lambda name: name != "loss"):
        if (curve := _describe(name, runs)) and (lines := _lines(name, runs)):
            sections[curve.section].append(line_chart(curve.title, curve.note, lines, "step", curve.scale))
    return {section: charts for section, charts in sections.items() if charts}


def _describe(name: str, runs: Mapping[str, Metrics]) -> Curve | None:
    measure, _, source = name.partition("/")
    if measure == "knn":
        return Curve("Validation", f"k-NN accuracy on {source}", "Frozen features, on validation rows.", "percent")
    if measure.startswith("val_") and source:
        measure, note = measure.removeprefix("val_"), "With all channels, on validation rows."
        return Curve(
            "Validation",
            f"{title(measure, heading=True)} on {source}",
            note,
            "percent" if measure in FRACTIONS else "free",
        )
    differs = (row[name] != row.get("loss") for rows in runs.values() for row in rows if name in row)
    if name.endswith("_loss") and any(differs):
        return Curve("Training", f"Loss term: {name.removesuffix('_loss').replace('_', ' ')}", "Before its weight.")
    return KNOWN.get(name)


def _lines(name: str, runs: Mapping[str, Metrics]) -> list[Line]:
    lines = []
    for number, (run, rows) in enumerate(runs.items()):
        if points := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
            steps, values = zip(*points, strict=True)
            lines.append(Line(run if len(runs) > 1 else "", COLOURS[number % len(COLOURS)], steps, values))
    return lines
