"""A saved score, with its confusion matrix and the charts of its channel subsets."""

from dataclasses import dataclass
from typing import Any

from icvit.reporting.matrices import Matrix, confusion_matrix
from icvit.reporting.pictures import COLOURS, Chart, Line, bar_chart, line_chart


@dataclass
class Score:
    saved: dict[str, Any]
    charts: list[Chart]
    matrices: list[Matrix]


def illustrate(saved: dict[str, Any]) -> Score:
    if charts := _subset_charts(saved):  # their confusion matrix would repeat that of all channels
        return Score(saved, charts, [])
    return Score(saved, [], [confusion_matrix(saved["confusion"], saved["classes"])] if saved.get("confusion") else [])


def _subset_charts(saved: dict[str, Any]) -> list[Chart]:
    charts, measure = [], saved.get("measure", "accuracy").replace("_", " ").capitalize()
    if by_size := saved.get("by_size"):
        sizes, means, spreads = ([row[key] for row in by_size] for key in ("size", "mean", "std"))
        note = "Mean and standard deviation over the subsets of each size."
        line = Line("", COLOURS[0], sizes, means, spreads)
        charts.append(line_chart(f"{measure} with fewer channels", note, [line], "channels", "percent"))
    if drop_loss := saved.get("drop_loss"):
        charts.append(
            bar_chart(
                "Loss from dropping a channel",
                f"{measure} lost without it. Below 0, dropping it helped.",
                drop_loss,
                "z.1%",
            )
        )
    return charts
