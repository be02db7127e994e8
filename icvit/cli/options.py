"""Arguments and options that several commands have."""

import json
from typing import Any

import click

from icvit.console import speaks

DATA_HELP = "Shards, a folder of shard folders, or images to pack into the cache."
WEIGHTS_HELP = "A run, an export, another project's checkpoint, or hf:owner/name."
ENCODER_HELP = (
    "A run, an export, a checkpoint, hf:owner/name, timm:NAME, or a baseline: intensity or random. "
    "Its own settings may follow, as in W,input.size=96."
)

settings = click.argument("settings", nargs=-1, metavar="[PRESET|FILE.yaml|key=value]...")
data = click.option("--data", multiple=True, required=True, metavar="D", help=f"{DATA_HELP} May be repeated.")
channels = click.option(
    "--channels",
    metavar="a,b",
    callback=lambda _context, _option, text: text and [name.strip() for name in text.split(",")],
    help="Use only these channels.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def print_json(result: Any) -> None:
    if speaks():
        click.echo(json.dumps(result))
