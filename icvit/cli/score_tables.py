"""Results of `icvit eval` as tables."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich import box
from rich.table import Column, Table

from icvit.console import stdout
from icvit.reporting import comparison
from icvit.targets.measures import main_score, points, title, written

Result = dict[str, Any]
LOG_WIDTH = 200
MOST_BY_K = 4  # results; with more, other values of k would bury the comparison
CLASSIFIERS = {"knn": "1-NN, {metric}", "sgd": "the official SGD classifier", "linear": "icvit's linear probe"}


def print_tables(protocol: str, results: Sequence[Result]) -> None:
    if not stdout.is_terminal:  # a log has no width to fold rows at
        stdout.width = max(stdout.width, LOG_WIDTH)
    stdout.print(*tables(protocol, results))


def tables(protocol: str, results: Sequence[Result]) -> Iterator[Table]:
    if protocol == "chammi":
        yield _chammi(results)
        return
    results = comparison.with_partials(results)
    if results:
        yield _overview(results)
    for source, compared in comparison.by_problem(results).items():
        if "by_k" in compared[0] and len(results) <= MOST_BY_K:
            yield _compare(f"{source}: accuracy by k", "k", compared, _by_k)
        if "miou" in compared[0]:
            yield _compare(f"{source}: IoU by class", "class", compared, _iou)
        if "few_shot" in compared[0]:
            yield _compare(
                f"{source}: {title(main_score(compared[0])[0])} with fewer labels", "train rows", compared, _few_shot
            )
        if "by_size" in compared[0]:
            sampled = ", on a sample of them" if compared[0]["sampled"] else ""
            yield _compare(
                f"{source}: {_measure(compared)} of subsets{sampled}", "channels (subsets)", compared, _by_size
            )
            yield _compare(f"{source}: {_measure(compared)} lost without a channel", "channel", compared, _drop_loss)


def _table(title: str, names: Sequence[str], numbers: Sequence[str], caption: str | None = None) -> Table:
    columns = [Column(name, overflow="fold") for name in names]
    columns += [Column(name, justify="right", overflow="fold") for name in numbers]
    width = min(max(len(title), len(caption or "")), 70)
    return Table(*columns, title=title, caption=caption, box=box.SIMPLE_HEAD, pad_edge=False, min_width=width)


def _overview(results: Sequence[Result]) -> Table:
    headings, sections = comparison.table(results)
    table = _table(comparison.title(results), headings[:1], headings[1:], comparison.caption(results))
    for section, rows in sections.items():
        table.add_row(section, style="bold")
        for name, *cells in rows:
            table.add_row(f"  {name}", *cells)
    return table


def _chammi(results: Sequence[Result]) -> Table:
    def cells(result: Result) -> dict[str, str]:
        summaries = {"Avg of WTC and HPA, without CP": result["avg_wtc_hpa"], "CPS, of all three": result["cps"]}
        return {name: f"{100 * value:.2f}" for name, value in (result["tasks"] | summaries).items()}

    classifier = CLASSIFIERS[results[0]["classifier"]].format(**results[0])
    return _compare(f"CHAMMI: macro-F1 in percent, by {classifier}", "task", results, cells)


def _compare(title: str, heading: str, results: Sequence[Result], cells: Callable[[Result], dict[str, str]]) -> Table:
    """A column for each result."""
    names, columns = [result.get("weights") or result["features"] for result in results], list(map(cells, results))
    table = _table(title, [heading], names)
    for row in dict.fromkeys(row for column in columns for row in column):
        table.add_row(row, *(column.get(row, "") for column in columns))
    return table


def _measure(results: Sequence[Result]) -> str:
    return " or ".join(sorted({title(result["measure"]) for result in results}))


def _iou(result: Result) -> dict[str, str]:
    return {name: f"{scores['iou']:.1%}" for name, scores in result["per_class"].items()}


def _by_k(result: Result) -> dict[str, str]:
    return {str(row["k"]): f"{row['accuracy']:.1%}" for row in result["by_k"]}


def _few_shot(result: Result) -> dict[str, str]:
    rows, measure = result["few_shot"], main_score(result)[0]
    return {f"{100 * row['fraction']:g}% ({row['train_samples']:,})": written(measure, row[measure]) for row in rows}


def _by_size(result: Result) -> dict[str, str]:
    rows, name = reversed(result["by_size"]), result["measure"]
    return {
        f"{row['size']} ({row['count']})": f"{written(name, row['mean'])} ± {points(name, row['std'])}" for row in rows
    }


def _drop_loss(result: Result) -> dict[str, str]:
    return {name: points(result["measure"], loss) for name, loss in result["drop_loss"].items()}
