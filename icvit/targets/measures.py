"""How scores are named and written, in tables, model cards and reports."""

from collections.abc import Mapping
from typing import Any

FRACTIONS = {"accuracy": "accuracy", "macro_f1": "macro F1", "mean_average_precision": "mAP", "miou": "mIoU"}
TITLES = FRACTIONS | {"r2": "R²", "mae": "MAE"}
HEADLINES = ("miou", "accuracy", "macro_f1", "mean_average_precision", "r2", "mae")


def title(measure: str, heading: bool = False) -> str:
    words = TITLES.get(measure, measure)
    return words[0].upper() + words[1:] if heading and words.partition(" ")[0].islower() else words


def written(measure: str, value: float | None) -> str:
    """Fractions as percentages, and all else as it is."""
    return "" if value is None else format(value, ".1%" if measure in FRACTIONS else ".4g")


def points(measure: str, value: float, sign: str = "") -> str:
    """A difference or an interval's end: without the percent sign."""
    return format(100 * value, f"{sign}z.1f") if measure in FRACTIONS else format(value, f"{sign}z.3g")


def interval_key(measure: str) -> str:
    """Where a result has a score's interval."""
    return "interval" if measure == "accuracy" else f"{measure}_interval"


def headlines(result: Mapping[str, Any]) -> list[str]:
    """The scores of a result that a table shows, the main one first. A failure has none."""
    return [name for name in dict.fromkeys([*HEADLINES, result.get("measure", "")]) if name in result]


def main_score(result: Mapping[str, Any]) -> tuple[str, float, list[float]]:
    """Its name, its value, and the ends of its interval if it has one."""
    measure = headlines(result)[0]
    return measure, result[measure], result.get(interval_key(measure)) or []
