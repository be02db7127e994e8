"""How scores are named and written, in tables, model cards and reports."""

from collections.abc import Mapping
from typing import Any

FRACTIONS = {"accuracy": "Accuracy", "macro_f1": "Macro F1", "mean_average_precision": "mAP", "miou": "mIoU"}
TITLES = FRACTIONS | {"r2": "R²", "mae": "MAE"}
HEADLINES = ("miou", "accuracy", "macro_f1", "r2", "mae")


def title(measure: str) -> str:
    return TITLES.get(measure, measure)


def written(measure: str, value: float | None) -> str:
    """Fractions as percentages, and all else as it is."""
    return "" if value is None else format(value, ".1%" if measure in FRACTIONS else ".4g")


def interval_key(measure: str) -> str:
    """Where a result has a score's interval."""
    return "interval" if measure == "accuracy" else f"{measure}_interval"


def headlines(result: Mapping[str, Any]) -> list[str]:
    """The scores of a result that a table shows. The first has its interval beside it."""
    return [name for name in dict.fromkeys([*HEADLINES, result.get("measure", "")]) if name in result]


def written_interval(result: Mapping[str, Any]) -> str:
    measure = headlines(result)[0]
    return " to ".join(written(measure, end) for end in result.get(interval_key(measure)) or ())
