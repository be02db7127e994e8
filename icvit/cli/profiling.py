"""`icvit profile`."""

from typing import Any

import click
from rich import box
from rich.table import Column, Table

from icvit.cli import options
from icvit.console import stdout

TREATMENTS_SHOWN = 30


@click.command()
@click.argument("cells", metavar="CELLS.parquet...", nargs=-1, required=True)
@click.option("--by", required=True, metavar="plate,well", help="Cells that agree in these columns make one profile.")
@click.option("--out", required=True, metavar="FILE.parquet", help="The table of profiles to write.")
@click.option(
    "--control", multiple=True, metavar="COLUMN=VALUE", help="The negative controls, to normalise to. May be repeated."
)
@click.option("--match", metavar="COLUMN", help="Score how well the replicates that share it find each other.")
@click.option("--ranking", metavar="FILE.csv", help="With --match: write every treatment's scores.")
@click.option("--aggregate", type=click.Choice(["median", "mean"]), default="median", show_default=True)
@click.option("--whiten/--no-whiten", default=True, show_default=True, help="Damp what varies among the controls.")
@click.option("--plate", metavar="COLUMN", help="What is normalised apart.  [default: the column named like a plate]")
@click.option("--well", metavar="COLUMN", help="What counts as one replicate.  [default: the one named like a well]")
@click.option("--seed", default=0, show_default=True, help="For the held-out controls and the permutations.")
@click.option("--overwrite", is_flag=True, help="Replace the profiles of another table.")
@options.as_json
def profile(as_json: bool, **arguments: Any) -> None:
    """Aggregate cells to profiles, normalise them to the controls, and rank treatments.

    Several tables, such as one for each plate, are read as one.

    \b
    Example:
      icvit profile cells.parquet --by plate,well --control treatment=DMSO --match treatment --out wells.parquet
    """
    from icvit.commands.profile import profile

    result = profile(**arguments)
    if as_json:
        options.print_json(result)
    elif "map" in result:
        _print_ranking(result)


def _print_ranking(result: dict[str, Any]) -> None:
    from icvit.profiling.ranking_file import ranking_rows

    rows, across = ranking_rows(result), result["across_plates"]
    formats = {"wells": "d", "map": ".2f", "chance": ".2f", "p": ".2g", "smallest_p": ".2g", "q": ".2g"}
    headings = ["wells", "mAP", "chance", "p", "smallest\np", "q"]
    if across:
        formats |= {"across_plates_map": ".2f", "across_plates_q": ".2g"}
        headings += ["mAP across\nplates", "q"]
    numbers = (Column(heading, justify="right") for heading in headings)
    table = Table(Column("treatment", overflow="fold"), *numbers, "", box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for row in rows[:TREATMENTS_SHOWN]:
        cells = ("" if row[key] is None else format(row[key], form) for key, form in formats.items())
        table.add_row(row["treatment"], *cells, "*" if row["significant"] else "")
    stdout.print(table)
    if len(rows) > TREATMENTS_SHOWN:
        stdout.print(f"These are the first {TREATMENTS_SHOWN}. --ranking FILE.csv writes all.")
    for title, summary in ((f"Against {result['against']}", result), ("Across plates", across)):
        if summary:
            stdout.print(
                f"{title}: mAP {summary['map']:.3f}, by chance {summary['chance']:.3f}; {summary['significant']:,} of "
                f"{len(summary['treatments']):,} significant at q <= {summary['false_discovery_rate']:g}."
            )


COMMANDS: list[click.Command] = [profile]
