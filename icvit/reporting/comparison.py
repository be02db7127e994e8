"""The results of one `icvit eval` as a table and a plot, and as files."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from icvit.errors import require
from icvit.files import require_writable, write_csv, write_text
from icvit.targets import measures
from icvit.targets.measures import headlines, main_score, points, written
from icvit.weights.sidecar import read_json

Result = dict[str, Any]

SUFFIXES = (".json", ".csv", ".html")


def with_partials(results: Sequence[Result]) -> list[Result]:
    """The scores on the `partial` channels become results of their own."""
    parts = []
    for result in results:
        parts.append(result)
        if partial := result.get("partial"):
            parts.append(partial | {"source": f"{partial['source']}, {len(partial['channels'])} of its channels"})
    return parts


def by_problem(results: Sequence[Result]) -> dict[str, list[Result]]:
    """By source and label, best first."""
    problems = defaultdict(list)
    for result in sorted(results, key=lambda result: -main_score(result)[1]):
        problems[result["source"], result.get("label")].append(result)
    order = dict.fromkeys((result["source"], result.get("label")) for result in results)
    return {f"{source}, by {label}" if label else source: problems[source, label] for source, label in order}


def title(results: Sequence[Result]) -> str:
    first = results[0]
    return f"{first['protocol']}{f', k = {k}' if (k := first.get('k')) else ''}, on {first['split']}"


def caption(results: Sequence[Result]) -> str:
    chosen_here = results[0]["protocol"] == "linear" and results[0]["split"] == "val"
    notes = {
        "The probe was chosen on these rows, so the scores are optimistic.": chosen_here,
        "Differences are paired over groups, with intervals that hold together at 95%. Within noise "
        "means that these rows cannot tell it from the best.": any("difference" in result for result in results),
    }
    return " ".join(note for note, applies in notes.items() if applies)


def table(results: Sequence[Result]) -> tuple[list[str], dict[str, list[list[str]]]]:
    """The headings of the columns that are not empty, and each problem's rows."""
    sections = {
        f"{name} ({members[0]['samples']:,} images)": list(map(_cells, members))
        for name, members in by_problem(results).items()
    }
    every = [row for rows in sections.values() for row in rows]
    known = dict.fromkeys(["weights", *(key for result in results for key in _scores(result)), *every[0]])
    headings = [heading for heading in known if any(row.get(heading) for row in every)]
    return headings, {name: [[row.get(key, "") for key in headings] for row in rows] for name, rows in sections.items()}


def _scores(result: Result) -> dict[str, str]:
    measure, _, ends = main_score(result)
    first, *others = ((measures.title(name), written(name, result[name])) for name in headlines(result))
    interval = ("-" if measure in measures.FRACTIONS else " to ").join(points(measure, end) for end in ends)
    stated = measures.interval_key(measure) in result  # a target of the user's may give none
    return dict([first, ("95% interval", interval or "too few groups" * stated), *others])


def _cells(result: Result) -> dict[str, str]:
    difference, rate = result.get("difference", {}), result.get("images_per_s")
    measure = difference.get("measure", "")
    ends = " to ".join(points(measure, end, "+") for end in difference.get("interval") or ())
    behind = points(measure, difference["value"]) if difference.get("verdict", "best") != "best" else ""
    return {
        "weights": result["weights"],
        **_scores(result),
        "from the best": f"{behind} ({ends})" if ends else behind,
        "verdict": difference.get("verdict", ""),
        "features": f"{result['feature_width']:,}" if "feature_width" in result else "",
        "input": _input(result),
        "images/s": f"{rate:,.0f}" if rate and rate >= 10 else f"{rate:.2g}" if rate else "",
    }


def _input(result: Result) -> str:
    size, stats = result.get("input_size"), result.get("stats") or "none"
    scaling = {"none": "", "model": "own stats", "per-image": "per-image"}.get(
        stats, f"{stats.partition(':')[0]} stats"
    )
    return ", ".join(filter(None, [size and f"{size} px", result.get("rgb") and "RGB", scaling]))


def is_result_file(out: Path) -> bool:
    return out.suffix.lower() in SUFFIXES


def output_files(out: Path, protocol: str, split: str, overwrite: bool) -> list[Path]:
    """`out` itself if its suffix names a format, and else one file of each format in it."""
    files = [out] if is_result_file(out) else [out / f"{protocol}-{split}{suffix}" for suffix in SUFFIXES]
    require(files == [out] or not out.is_file(), f"--out {out} must be a folder, or end in {', '.join(SUFFIXES)}.")
    for file in files:
        require_writable(file)
        require(not file.is_dir(), f"{file} is a folder. Choose another --out.")
        require(overwrite or not file.exists(), f"{file} exists. Choose another --out, or pass --overwrite.")
    return files


def write_results(path: Path, results: Sequence[Result]) -> None:
    if path.suffix.lower() == ".json":
        write_text(path, json.dumps({"results": results}, indent=1))
    elif path.suffix.lower() == ".csv":
        rows = list(map(_flat, with_partials(results)))
        names = list(dict.fromkeys(name for row in rows for name in row))
        write_csv(path, [names, *([row.get(name) for name in names] for row in rows)])
    else:
        from icvit.reporting.page import render  # it needs matplotlib

        write_text(path, render([], [results]))


def read_results(path: Path) -> list[Result]:
    """As `--out` or `--json` wrote them."""
    content = read_json(path)
    results = content.get("results", [content])
    known = isinstance(results, list) and all(
        isinstance(each, dict) and {"protocol", "weights"} <= each.keys() for each in results
    )
    require(known, f"{path} holds no results of `icvit eval`. Name what its --out or --json wrote.")
    return list(results)


def _flat(result: Result) -> dict[str, Any]:
    """Its single values, and both ends of its intervals."""
    nested = {f"difference_{key}": value for key, value in result.get("difference", {}).items()}
    row: dict[str, Any] = {}
    for name, value in (result | nested).items():
        if name.endswith("interval"):
            row |= zip((f"{name}_low", f"{name}_high"), value or (None, None), strict=True)
        elif not isinstance(value, list | dict):
            row[name] = value
    return row | {"channels": ";".join(result.get("channels", ()))}
