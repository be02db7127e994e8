"""The command line. Each command imports its code when it runs, so that `--help` does not wait for torch."""

import sys

import click

from icvit import __version__
from icvit.cli import launch, packing, profiling, scoring, training, weights
from icvit.errors import UserError, explaining_memory_errors

MODULES = (packing, training, weights, scoring, profiling, launch)


@click.group(commands=[command for module in MODULES for command in module.COMMANDS])
@click.version_option(__version__)
def program() -> None:
    """Foundation models for multi-channel images.

    \b
    Example:
      icvit demo
    """


def main() -> None:
    try:
        with explaining_memory_errors("Ask for more, or lower batch_size, input.size or workers."):
            program(prog_name="icvit")
    except (UserError, OSError) as error:  # a full disk or a folder without permission is the user's to fix too
        click.echo(f"Error: {error}", err=True)
        sys.exit(2)
