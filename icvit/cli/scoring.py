"""The commands that score weights."""

from typing import Any

import click

from icvit.cli import options
from icvit.cli.score_tables import print_tables
from icvit.console import speaks
from icvit.errors import UserError, require


@click.command(name="eval")
@click.argument("protocol", type=click.Choice(["knn", "linear", "accuracy", "subsets", "chammi"]))
@options.settings
@click.option("--weights", multiple=True, metavar="W", help=f"{options.ENCODER_HELP} May be repeated.")
@options.data
@click.option("--split", type=click.Choice(["val", "test"]), default="test", show_default=True)
@options.channels
@click.option(
    "--features",
    multiple=True,
    metavar="TABLE",
    help="Features made elsewhere: Parquet or CSV with a Metadata_id column. May be repeated. "
    "For chammi, a folder with <Allen|HPA|CP>/features.npy.",
)
@click.option("--classifier", type=click.Choice(["knn", "sgd", "linear"]), help="chammi.  [default: knn, with k = 1]")
@click.option("--metric", type=click.Choice(["cosine", "l2"]), help="chammi, for knn.  [default: cosine]")
@click.option(
    "--out",
    metavar="PATH",
    help="Also write a .json, .csv or .html file, or a folder with all three. "
    "For chammi, the folder of the official files.  [default: in the run]",
)
@click.option("--overwrite", is_flag=True, help="Replace the files of --out.")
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
      icvit eval knn --weights runs/a --weights timm:resnet18 --weights intensity --data data/cells --out scores
      icvit eval chammi --weights runs/a --data data/chammi
    """
    chammi = {name: arguments.pop(name) for name in ("classifier", "metric")}
    from icvit.hardware import pick_device

    pick_device()
    if protocol == "chammi":
        results = _chammi(settings, **chammi, **arguments)
    else:
        for name, value in chammi.items():
            require(value is None, f"--{name} belongs to `icvit eval chammi`. Leave it out.")
        from icvit.commands.evaluate import evaluate

        results = evaluate(protocol, *settings, **arguments)
    if as_json:
        options.print_json(results[0] if len(results) == 1 else {"results": results})
    elif speaks():
        print_tables(protocol, [result for result in results if "error" not in result])
    # Only the first process fails: the launcher would else stop it before it has written and printed the others.
    if speaks() and (failed := [result for result in results if "error" in result]):
        causes = {result["error"]: result["weights"] for result in reversed(failed)}
        lines = [f"{weights}: {error}" for error, weights in reversed(causes.items())]
        raise UserError("\n  ".join([f"{len(failed)} of the {len(results)} scores are missing.", *lines]))


def _chammi(
    settings: tuple[str, ...],
    split: str,
    classifier: str | None,
    metric: str | None,
    features: tuple[str, ...],
    overwrite: bool,
    **arguments: Any,
) -> list[dict[str, Any]]:
    require(split == "test", "CHAMMI has no val split. Leave --split out, or use `eval knn --split val`.")
    require(not metric or classifier in (None, "knn"), f"--metric belongs to knn, not {classifier}. Leave it out.")
    require(len(features) < 2 and not overwrite, "eval chammi takes one --features, and no --overwrite.")
    from icvit.commands.chammi import evaluate_chammi

    chosen = [f"chammi.{key}={value}" for key, value in (("classifier", classifier), ("metric", metric)) if value]
    return evaluate_chammi(*settings, *chosen, features=next(iter(features), None), **arguments)


COMMANDS = [evaluate]
