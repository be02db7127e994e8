"""The training commands."""

import os
import shlex
from datetime import timedelta
from typing import Any

import click

from icvit.cli import options

REMEDIES = {
    "loader": "Raise workers, move the shards to a local disk, or pack large images with --tile.",
    "matrix products": "Only a smaller model, fewer tokens or more devices would help much.",
    "small operations": "Try a larger batch_size or, on a GPU, compile=true.",
}

run_folder = click.option("--out", required=True, metavar="RUN", help="The run's folder. The same command resumes it.")


@click.command()
@options.settings
@options.data
@run_folder
@click.option("--weights", metavar="W", help=f"Continue from these. {options.WEIGHTS_HELP}")
def pretrain(settings: tuple[str, ...], **arguments: Any) -> None:
    """Pretrain a ViT on one random channel per image.

    \b
    Objectives: dinov2 (default), ibot, dino; or method=coding-rate, lejepa or simdino.
    Sizes: vit-s16 (default), vit-s8, vit-b16, vit-l16.
    For a laptop: tiny, which trains with the coding rate unless told otherwise.
    From a stock model: method=distill teacher=hf:facebook/dinov2-small.

    \b
    Example:
      icvit pretrain tiny --data shards/cells --out runs/cells steps=1000
    """
    from icvit.commands.train import pretrain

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
    from icvit.commands.train import finetune

    finetune(*settings, **arguments)


@click.command()
@click.option("--out", default="icvit-demo", show_default=True, metavar="DIR", help="Where everything is written.")
def demo(out: str) -> None:
    """Pack, pretrain, export and score a small synthetic set.

    \b
    Example:
      icvit demo --out /tmp/demo
    """
    from icvit.commands.demo import demo_commands, demo_environment

    os.environ.update(demo_environment())
    for words in demo_commands(out):
        click.secho(f"\n$ {shlex.join(['icvit', *words])}", bold=True, err=True)
        click.get_current_context().find_root().command.main(words, "icvit", standalone_mode=False)


@click.command()
@click.argument("command", type=click.Choice(["pretrain", "finetune"]))
@options.settings
@options.data
@click.option("--weights", metavar="W", help=f"As the command would be given. {options.WEIGHTS_HELP}")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=10, show_default=True, help="Of timed steps.")
@options.as_json
def bench(command: str, settings: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Time a training command on this machine: speed, memory, the largest batch and the whole run.

    \b
    Example:
      icvit bench pretrain vit-s16 --data shards/cells epochs=100
    """
    from icvit.commands.bench import bench

    result = bench(command, *settings, **arguments)
    if as_json:
        options.print_json(result)
        return
    lines = {
        "Hardware": "{hardware}, {precision}, " + ("compiled" if result["compiled"] else "not compiled"),
        "Speed": "{images_per_s:,.1f} images/s: {matrix_share:.0%} of the matrix rate, {data_wait:.0%} data wait",
        "Memory": "{peak_gb:.1f} GB at batch_size={batch_size} accumulate={accumulate}",
        "Largest batch": "about {largest_batch:,} images at a time; for more, set accumulate",
        "Whole run": f"{timedelta(seconds=round(result['run_seconds']))} for {{steps:,}} steps, without validation",
        "Limited by": "{limit}. " + REMEDIES[result["limit"]],
    }
    for name, text in lines.items():
        click.echo(f"{name:15}{text.format(**result)}")


COMMANDS = [demo, pretrain, finetune, bench]
