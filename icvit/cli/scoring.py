"""The commands that score weights."""

from typing import Any

import click

from icvit.cli import options
from icvit.cli.score_tables import tables
from icvit.console import speaks, stdout
from icvit.errors import require


@click.command(name="eval")
@click.argument("protocol", type=click.Choice(["knn", "linear", "accuracy", "subsets", "chammi"]))
@options.settings
@click.option("--weights", multiple=True, metavar="W", help=f"{options.WEIGHTS_HELP} May be repeated.")
@options.data
@click.option("--split", type=click.Choice(["val", "test"]), default="test", show_default=True)
@options.channels
@click.option("--features", metavar="DIR", help="chammi: score DIR/<Allen|HPA|CP>/features.npy in place of weights.")
@click.option("--classifier", type=click.Choice(["knn", "sgd", "linear"]), help="chammi.  [default: knn, with k = 1]")
@click.option("--metric", type=click.Choice(["cosine", "l2"]), help="chammi, for knn.  [default: cosine]")
@click.option("--out", metavar="DIR", help="chammi: for the official feature and result files.  [default: in the run]")
@options.as_json
def evaluate(protocol: str, settings: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Score weights on labelled images.

    \b
    knn, linear  a classifier on frozen features
    accuracy     a finetuned model's own predictions
    subsets      every subset of the channels
    chammi       CHAMMI's nine tasks

    \b
    Examples:
      icvit eval linear --weights runs/a --weights runs/b --data data/cells
      icvit eval chammi --weights runs/a --data data/chammi
    """
    chammi = {name: arguments.pop(name) for name in ("features", "classifier", "metric", "out")}
    from icvit.hardware import pick_device

    pick_device()
    if protocol == "chammi":
        results = _chammi(settings, **chammi, **arguments)
    else:
        for name, value in chammi.items():
            require(value is None, f"--{name} belongs to `icvit eval chammi`. Leave it out.")
        require(arguments["weights"], f"eval {protocol} needs --weights. {options.WEIGHTS_HELP}")
        from icvit.commands.evaluate import evaluate

        results = evaluate(protocol, *settings, **arguments)
    if as_json:
        options.print_json(results[0] if len(results) == 1 else {"results": results})
    elif speaks():
        stdout.print(*tables(protocol, results))


def _chammi(
    settings: tuple[str, ...], split: str, classifier: str | None, metric: str | None, **arguments: Any
) -> list[dict[str, Any]]:
    require(split == "test", "CHAMMI has no val split. Leave --split out, or use `eval knn --split val`.")
    require(not metric or classifier in (None, "knn"), f"--metric belongs to knn, not {classifier}. Leave it out.")
    from icvit.commands.chammi import evaluate_chammi

    chosen = [f"chammi.{key}={value}" for key, value in (("classifier", classifier), ("metric", metric)) if value]
    return evaluate_chammi(*settings, *chosen, **arguments)


COMMANDS = [evaluate]
