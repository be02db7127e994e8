"""The study's tables and plot. The page's prose is left as it is: each table goes between its two markers."""

import re
from statistics import mean, stdev

from matplotlib.figure import Figure

from eval.study import plan

COLUMNS = {
    "frozen": {"linear": "Linear", "knn": "k-NN"},
    "trials": {"linear": "Linear", "knn": "k-NN"},
    "features": {"linear": "Linear", "knn": "k-NN"},
    "finetuned": {"test": "Test", "val": "Validation", "partial": "Test, one channel missing"},
    "final": {"test": "Test", "partial": "Test, one channel missing"},
}


def write(page, results, scored, aside):
    text = page.read_text() if page.exists() else f"# Results\n\n![The mean test scores]({page.stem}.png)\n"
    frozen = results["frozen"]
    ordered = {**results, "frozen": {name: frozen[name] for name in [*plan.ENCODERS, *frozen]}}
    for name, columns in COLUMNS.items():
        block = f"<!-- {name} -->\n{table(ordered[name], columns, scored, aside if name == 'frozen' else [])}\n"
        block += seeds(frozen, scored) if name == "frozen" else ""
        text, found = re.subn(rf"<!-- {name} -->.*?(?=<!-- end -->)", lambda _, block=block: block, text, flags=re.S)
        text += "" if found else f"\n{block}<!-- end -->\n"
    page.write_text(text)
    plot(ordered, scored).savefig(page.with_suffix(".png"), dpi=100)


def average(values, scored):
    return 100 * mean(values[name] for name in scored)


def table(rows, columns, scored, aside):
    """A cell is the mean over the scored sets, then each set's own figure."""
    timed = all("minutes" in row for row in rows.values())
    lines = [["", *columns.values(), *(["Minutes"] if timed else [])]]
    lines.append(["---"] * len(lines[0]))
    for name, row in rows.items():
        cells = []
        for values in map(row.get, columns):
            each, apart = (", ".join(f"{100 * values[s]:.1f}" for s in sets if s in values) for sets in (scored, aside))
            cells.append(f"**{average(values, scored):.1f}** ({each}{apart and '; ' + apart})")
        lines.append([name, *cells, *([f"{max(row['minutes'].values()):.1f}"] if timed else [])])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def seeds(frozen, scored):
    parts = []
    for column, title in COLUMNS["frozen"].items():
        means = [average(frozen[f"tiny, seed {seed}"][column], scored) for seed in plan.SEEDS]
        parts.append(f"{title} {mean(means):.1f} ± {stdev(means):.1f}")
    return f"\n`tiny` over its seeds, as mean ± standard deviation: {', '.join(parts)}.\n"


def plot(results, scored):
    figure = Figure(figsize=(13, 4.6), layout="constrained")
    panels = {
        "Frozen": (results["frozen"], COLUMNS["frozen"]),
        "Finetuned": (results["finetuned"] | results["final"], COLUMNS["final"]),
    }
    for axes, (title, (rows, columns)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for (column, label), marker in zip(columns.items(), "os", strict=True):
            axes.plot([average(row[column], scored) for row in rows.values()], list(rows), marker, label=label)
        axes.set(title=title, xlabel="Mean test accuracy (%)")
        axes.invert_yaxis()
        axes.grid(alpha=0.3)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2, frameon=False)
    return figure
