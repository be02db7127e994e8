"""`icvit launch`, which submits other commands to a cluster."""

from pathlib import Path
from typing import Any

import click

from icvit.cli import packing, scoring, training, weights
from icvit.errors import UserError, require, suggest

LAUNCHABLE = {
    command.name: command
    for command in (
        packing.shards,
        training.pretrain,
        training.finetune,
        weights.embed,
        weights.predict,
        scoring.evaluate,
    )
}


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("site", metavar="SITE.yaml")
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="shards|pretrain|finetune|embed|predict|eval ...")
@click.option("--dry-run", is_flag=True, help="Check everything and print the batch script, but submit nothing.")
@click.option(
    "--sweep",
    multiple=True,
    metavar="key=a,b,c",
    help="A job for each value. The key is a setting, `preset`, `weights` or `data`. Repeat it for all combinations.",
)
@click.option("--site", "changes", multiple=True, metavar="key=value", help="Change a value of the site file.")
def launch(site: str, words: tuple[str, ...], dry_run: bool, sweep: tuple[str, ...], changes: tuple[str, ...]) -> None:
    """Run a command on a Slurm cluster, or as several processes here.

    \b
    Example:
      icvit launch launch/slurm.yaml --site nodes=4 pretrain --data shards --out runs/big batch_size=1024
    """
    require(words, f"Give a site file and then a command: {', '.join(map(str, LAUNCHABLE))}.")
    name, *rest = words
    if name not in LAUNCHABLE:
        raise UserError(f"'{name}' cannot be launched. {suggest(name, map(str, LAUNCHABLE))}")
    require(not (sweep and name == "shards"), "Packing cannot be swept. Launch each set on its own.")
    swept = [text.partition("=")[0] for text in sweep]
    stand_ins = [f"--{key}=" for key in ("weights", "data") if key in swept]  # the sweep fills these in
    arguments = LAUNCHABLE[name].make_context(f"icvit {name}", [*rest, *stand_ins]).params

    from icvit.launch.site import load_site

    chosen = load_site(Path(site).expanduser(), changes)
    if name == "shards":
        from icvit.launch.packing import launch_packing

        click.echo(launch_packing(chosen, arguments, dry_run), nl=False)
        return

    from icvit.launch.submit import launch
    from icvit.launch.sweep import Command

    click.echo(launch(chosen, Command(name, arguments), sweep, run_parsed, dry_run), nl=False)


def run_parsed(name: str, arguments: dict[str, Any]) -> None:
    click.Context(LAUNCHABLE[name]).invoke(LAUNCHABLE[name], **arguments)


COMMANDS = [launch]
