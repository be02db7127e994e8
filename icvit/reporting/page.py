"""The HTML page. Jinja escapes every value, and the page's own policy forbids scripts and requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from statistics import median
from typing import Any

import jinja2

from icvit import __version__
from icvit.reporting import comparison
from icvit.reporting.curves import curve_charts
from icvit.reporting.figures import Figures
from icvit.reporting.pictures import COLOURS, interval_chart
from icvit.reporting.scores import Score
from icvit.targets import measures
from icvit.targets.measures import main_score

SIGNATURE = '<!doctype html>\n<!-- written by "icvit report" -->'
GREY = "#8a919c"


@dataclass
class Subject:
    """A run, or other weights, as the page shows it."""

    name: str
    model: str = "no checkpoint yet"
    data: list[str] = field(default_factory=list)
    steps: int | None = None
    metrics: list[dict[str, Any]] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    figures: list[Figures] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what is missing from the page, and why

    @property
    def step(self) -> int:
        return int(self.metrics[-1]["step"]) if self.metrics else 0

    @property
    def images_per_s(self) -> float | None:
        rates = [row["images_per_s"] for row in self.metrics if "images_per_s" in row]
        return median(rates) if rates else None


def _compared(results: Sequence[comparison.Result]) -> dict[str, Any]:
    """What the page shows of one `icvit eval`."""
    scored = [result for result in comparison.with_partials(results) if measures.headlines(result)]
    failed = [result for result in results if "error" in result]
    charts = []
    for name, members in comparison.by_problem(scored).items():
        colours = [GREY if each.get("difference", {}).get("verdict") == "worse" else COLOURS[0] for each in members]
        rows = [(each["weights"], *main_score(each)[1:], c) for each, c in zip(members, colours, strict=True)]
        measure = main_score(members[0])[0]
        note = f"{measures.title(measure, heading=True)} with its 95% interval. Grey is worse than the best."
        charts.append(interval_chart(name, note, rows, percent=measure in measures.FRACTIONS))
    words = {"title": comparison.title(scored), "caption": comparison.caption(scored)}
    return words | {"table": comparison.table(scored), "charts": charts, "matrices": [], "failed": failed}


def render(subjects: Sequence[Subject], comparisons: Sequence[Sequence[comparison.Result]] = ()) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.globals["measures"] = measures
    template = environment.from_string((files("icvit.reporting") / "page.html").read_text("utf-8"))
    curves = curve_charts({subject.name: subject.metrics for subject in subjects})
    compared = [_compared(results) for results in comparisons if any(map(measures.headlines, results))]
    return f"{SIGNATURE}\n{template.render(subjects=subjects, curves=curves, compared=compared, version=__version__)}\n"
