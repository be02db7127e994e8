"""Charts and images as data URIs. In an <img>, an SVG can neither run a script nor fetch anything."""

import base64
import io
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "svg.fonttype": "none",  # the browser's fonts cover more scripts
    "svg.hashsalt": "icvit",
    "text.parse_math": False,  # a label with two dollar signs is no formula
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a919c",
    "axes.formatter.useoffset": False,
}
_PAIRS = [to_hex(matplotlib.colormaps["tab20"](index)) for index in range(20)]
COLOURS = _PAIRS[::2] + _PAIRS[1::2]
MAX_POINTS = 500  # of a curve; longer ones are averaged down
MAX_TICK_LETTERS = 24
THUMBNAIL = 160

# Where a reading is judged by its distance from 0 or 100%, a close-up would make noise look alarming.
Scale = Literal["free", "from zero", "percent", "whole percent"]


@dataclass
class Chart:
    title: str
    note: str
    uri: str = ""
    legend: Sequence[tuple[str, str]] = ()  # name and colour; written as HTML, where long names wrap


class Line(NamedTuple):
    name: str
    colour: str
    x: Sequence[float]
    y: Sequence[float]
    spread: Sequence[float] | None = None


def line_chart(title: str, note: str, lines: Sequence[Line], x_label: str, scale: Scale) -> Chart:
    chart = Chart(title, note, legend=[(line.name, line.colour) for line in lines if line.name])
    with _drawing(chart, 2.3) as axes:
        for line in lines:
            x, y = _thinned(line.x), _thinned(line.y)
            axes.plot(x, y, color=line.colour, linewidth=1.4, marker="o" if len(x) <= 16 else "", markersize=3)
            if line.spread is not None:
                axes.fill_between(x, y - line.spread, y + line.spread, color=line.colour, alpha=0.15, linewidth=0)
        axes.set_xlabel(x_label)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        axes.grid(axis="y", color="#e6e8ec")
        if scale in ("percent", "whole percent"):
            axes.yaxis.set_major_formatter(lambda share, _: f"{share * 100:.4g}%")
        if scale in ("from zero", "whole percent"):
            axes.set_ylim(0, 1.03 if scale == "whole percent" else 1.05 * axes.get_ylim()[1])
    return chart


def bar_chart(title: str, note: str, values: Mapping[str, float], number_format: str) -> Chart:
    chart = Chart(title, note)
    with _drawing(chart, 0.3 + 0.24 * len(values)) as axes:
        bars = axes.barh(range(len(values)), list(values.values()), color=COLOURS[0])
        axes.bar_label(bars, [format(value, number_format) for value in values.values()], padding=3)
        axes.set_yticks(range(len(values)), list(map(_tick, values)))
        axes.use_sticky_edges = min(values.values()) >= 0
        axes.margins(x=0.25)
        axes.invert_yaxis()
        axes.xaxis.set_visible(False)
        axes.spines["bottom"].set_visible(False)
    return chart


def interval_chart(
    title: str, note: str, rows: Sequence[tuple[str, float, Sequence[float], str]], percent: bool
) -> Chart:
    """Each row has a name, a score, the ends of its interval if it has one, and a colour."""
    chart = Chart(title, note)
    with _drawing(chart, 0.5 + 0.26 * len(rows)) as axes:
        for place, (_, value, ends, colour) in enumerate(rows):
            axes.plot(ends, [place] * len(ends), color=colour, linewidth=1.6)
            axes.plot(value, place, "o", color=colour, markersize=5)
        axes.set_yticks(range(len(rows)), [_tick(name) for name, *_ in rows])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        if percent:
            axes.xaxis.set_major_formatter(lambda share, _: f"{share * 100:.4g}%")
        axes.grid(axis="x", color="#e6e8ec")
    return chart


def _tick(name: str) -> str:
    name = "".join(filter(str.isprintable, name))
    return (
        name
        if len(name) <= MAX_TICK_LETTERS
        else f"{name[: MAX_TICK_LETTERS // 2 - 1]}…{name[-MAX_TICK_LETTERS // 2 :]}"
    )


def scatter_chart(title: str, note: str, points: np.ndarray, labels: Sequence[str | None]) -> Chart:
    """The commonest labels get a colour each."""
    counts = Counter(label for label in labels if label is not None)
    colours = dict(zip(sorted(label for label, _ in counts.most_common(len(COLOURS))), COLOURS, strict=False))
    rest = [("other or unlabelled", "#c4c8cf")] if colours and not all(label in colours for label in labels) else []
    chart = Chart(title, note, legend=[*colours.items(), *rest])
    with _drawing(chart, 3.0) as axes:
        plain = "#c4c8cf" if colours else COLOURS[0]
        axes.scatter(points[:, 0], points[:, 1], 12, [colours.get(label or "", plain) for label in labels], lw=0)
        axes.set_axis_off()
    return chart


def agreement_chart(title: str, note: str, pairs: np.ndarray) -> Chart:
    """(n, 2): the truth and the prediction."""
    chart = Chart(title, note)
    with _drawing(chart, 3.2) as axes:
        axes.plot([pairs.min(), pairs.max()], [pairs.min(), pairs.max()], color="#8a919c", linewidth=1)
        axes.scatter(pairs[:, 0], pairs[:, 1], 10, COLOURS[0], alpha=0.6, lw=0)
        axes.set(xlabel="truth", ylabel="prediction")
    return chart


@contextmanager
def _drawing(chart: Chart, height: float) -> Iterator[Axes]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure, svg = Figure(figsize=(3.7, height), layout="constrained"), io.BytesIO()
        yield figure.add_subplot()
        figure.savefig(svg, format="svg", metadata={"Date": None})
    chart.uri = _data_uri("image/svg+xml", svg)


def _thinned(values: Sequence[float]) -> np.ndarray:
    return np.array([part.mean() for part in np.array_split(np.asarray(values, float), min(len(values), MAX_POINTS))])


def stretch(values: np.ndarray, axis: tuple[int, ...]) -> np.ndarray:
    """To 0..1, between the 0.5th and 99.5th percentiles over `axis`."""
    low, high = np.percentile(values, [0.5, 99.5], axis=axis, keepdims=True)
    return ((values - low) / np.where(high > low, high - low, 1)).clip(0, 1)


def png(values: np.ndarray, colour_map: str | None = None, side: int = THUMBNAIL, smooth: bool = True) -> str:
    """(H, W) or (H, W, 3) from 0 to 1. Unless it is `smooth`, shrinking it makes no new colours."""
    coloured = matplotlib.colormaps[colour_map](values)[..., :3] if colour_map else values
    image, file = Image.fromarray((coloured * 255).round().astype(np.uint8)), io.BytesIO()
    image.thumbnail((side, side), Image.Resampling.BICUBIC if smooth else Image.Resampling.NEAREST)
    image.save(file, "png")
    return _data_uri("image/png", file)


def _data_uri(media_type: str, file: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"
