"""The commands that score weights."""

from typing import Any

import click
from rich.table import Table

from icvit.cli import options
from icvit.console import speaks, stdout


@click.command(name="eval")
@click.argument("protocol", type=click.Choice(["knn", "linear", "accuracy"]))
@options.settings
@click.option("--weights", multiple=True, required=True, metavar="W", help=f"{options.WEIGHTS_HELP} May be repeated.")
@options.data
@click.option("--split", type=click.Choice(["val", "test"]), default="test", show_default=True)
@options.channels
@options.as_json
def evaluate(protocol: str, settings: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Score weights on labelled images.

    \b
    Example:
      icvit eval linear --weights runs/cells --data shards/cells
    """
    from icvit.jobs.evaluate import evaluate

    results = evaluate(protocol, *settings, **arguments)
    if as_json:
        options.print_json(results[0] if len(results) == 1 else {"results": results})
    elif speaks():
        table = Table(
            "weights", "source", "channels", "images", "accuracy", "macro F1", title=f"{protocol}, {arguments['split']}"
        )
        for result in [part for whole in results for part in (whole, whole.get("partial")) if part]:
            scores = (f"{result[name]:.1%}" for name in ("accuracy", "macro_f1"))
            table.add_row(
                result["weights"], result["source"], str(len(result["channels"])), str(result["samples"]), *scores
            )
        stdout.print(table)


COMMANDS = [evaluate]
