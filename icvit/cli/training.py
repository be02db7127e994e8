"""The commands that make weights."""

import shlex
from typing import Any

import click

from icvit.cli import options

run_folder = click.option("--out", required=True, metavar="RUN", help="The run's folder. The same command resumes it.")


@click.command()
@options.settings
@options.data
@run_folder
@click.option("--weights", metavar="W", help=f"Continue from these. {options.WEIGHTS_HELP}")
def pretrain(settings: tuple[str, ...], **arguments: Any) -> None:
    """Pretrain a ViT on one random channel per image.

    \b
    Objectives: dinov2 (default), ibot, dino.
    Sizes: vit-s16 (default), vit-s8, vit-b16, vit-l16, and tiny for a laptop.

    \b
    Example:
      icvit pretrain tiny --data shards/cells --out runs/cells steps=1000
    """
    from icvit.jobs.pretrain import pretrain

    pretrain(*settings, **arguments)


@click.command()
@options.settings
@options.data
@run_folder
@click.option("--weights", metavar="W", help=f"The backbone to start from. {options.WEIGHTS_HELP}")
def finetune(settings: tuple[str, ...], **arguments: Any) -> None:
    """Train a classifier on all channels.

    \b
    Recipes: channelvit (default), chadavit, dichavit, chamaevit; add dcvit to any.
    Baselines: early-fusion, depthwise, template-mixing, hypernet.

    \b
    Example:
      icvit finetune dcvit --weights runs/cells --data shards/cells --out runs/classifier
    """
    from icvit.jobs.finetune import finetune

    finetune(*settings, **arguments)


@click.command()
@click.option("--out", default="icvit-demo", show_default=True, metavar="DIR", help="Where everything is written.")
def demo(out: str) -> None:
    """Pack, pretrain, export and score a small synthetic set.

    \b
    Example:
      icvit demo --out /tmp/demo
    """
    from icvit.jobs.demo import demo_commands

    for words in demo_commands(out):
        click.secho(f"\n$ {shlex.join(['icvit', *words])}", bold=True, err=True)
        click.get_current_context().find_root().command.main(words, "icvit", standalone_mode=False)


COMMANDS = [demo, pretrain, finetune]
