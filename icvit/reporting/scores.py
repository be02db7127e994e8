"""A saved score, with its confusion matrix and the charts of its channel subsets."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from icvit.reporting.matrices import Matrix, confusion_matrix
from icvit.reporting.pictures import COLOURS, Chart, Line, agreement_chart, bar_chart, line_chart
from icvit.targets.measures import FRACTIONS, title

MOST_BARS = 50


@dataclass
class Score:
    saved: dict[str, Any]
    charts: list[Chart]
    matrices: list[Matrix]


def illustrate(saved: dict[str, Any]) -> Score:
    if charts := _subset_charts(saved):  # their confusion matrix would repeat that of all channels
        return Score(saved, charts, [])
    if pairs := saved.get("pairs"):
        note = f"{len(pairs):,} of the {saved['samples']:,} scored images. On the line they would be exact."
        charts.append(agreement_chart(f"Predicted and true {saved['target']}", note, np.array(pairs)))
    if "miou" in saved and len(saved["per_class"]) <= MOST_BARS:
        ious = {name: scores["iou"] for name, scores in saved["per_class"].items()}
        charts.append(bar_chart("IoU by class", "Over all labelled pixels.", ious, ".1%"))
    return Score(
        saved, charts, [confusion_matrix(saved["confusion"], saved["classes"])] if saved.get("confusion") else []
    )


def _subset_charts(saved: dict[str, Any]) -> list[Chart]:
    name = saved.get("measure", "accuracy")
    charts, measure, percent = [], title(name, heading=True), name in FRACTIONS
    if by_size := saved.get("by_size"):
        sizes, means, spreads = ([row[key] for row in by_size] for key in ("size", "mean", "std"))
        note = "Mean and standard deviation over the subsets of each size."
        line = Line("", COLOURS[0], sizes, means, spreads)
        charts.append(
            line_chart(f"{measure} with fewer channels", note, [line], "channels", "percent" if percent else "free")
        )
    if drop_loss := saved.get("drop_loss"):
        charts.append(
            bar_chart(
                "Loss from dropping a channel",
                f"{measure} lost without it. Below 0, dropping it helped.",
                drop_loss,
                "z.1%" if percent else "z.3g",
            )
        )
    return charts
