"""The commands that apply, describe and export weights."""

from typing import Any

import click

from icvit.cli import options


@click.command()
@click.argument("weights", metavar="W")
@click.option("--out", required=True, metavar="DIR", help="The folder to write.")
@click.option(
    "--format",
    type=click.Choice(["icvit", "transformers", "timm", "onnx"]),
    default="icvit",
    show_default=True,
    help="The library that will load it. A finetuned model needs icvit or onnx.",
)
@click.option("--size", type=int, metavar="N", help="Resize the position table for images of N pixels a side.")
def export(**arguments: Any) -> None:
    """Write a model for others to use, with its channels, statistics and a model card.

    \b
    Examples:
      icvit export runs/cells --out exports/cells
      icvit export runs/cells --out exports/cells-hf --format transformers
    """
    from icvit.commands.export import export

    export(**arguments)


@click.command()
@options.settings
@click.option("--weights", required=True, metavar="W", help=options.ENCODER_HELP)
@click.option("--data", required=True, metavar="D", help=options.DATA_HELP)
@click.option("--out", required=True, metavar="FILE.parquet", help="The table to write.")
@click.option(
    "--overwrite", is_flag=True, help="Replace a table that icvit wrote from other weights, data or settings."
)
@options.channels
def embed(settings: tuple[str, ...], **arguments: Any) -> None:
    """Write a row of features for every image. The same command again resumes.

    \b
    Example:
      icvit embed --weights runs/cells --data shards/cells --out cells.parquet
    """
    from icvit.commands.embed import embed
    from icvit.hardware import pick_device

    pick_device()
    embed(*settings, **arguments)


@click.command()
@options.settings
@click.option("--weights", required=True, metavar="W", help="A finetuned run, or its export.")
@click.option("--data", required=True, metavar="D", help="Shards, an image, a folder of images or a CSV manifest.")
@click.option(
    "--out",
    required=True,
    metavar="PATH",
    help="For classes and numbers, a .parquet or .csv file. For maps, a .tif file or a folder.",
)
@click.option("--overwrite", is_flag=True, help="Replace what icvit wrote from other weights, data or settings.")
@options.channels
@click.option("--axes", metavar="ZCYX", help="For image files: as in `icvit shards`, like the next five.")
@click.option("--reduce", metavar="MODE")
@click.option("--nodata", type=float)
@click.option("--pattern")
@click.option("--upsample", is_flag=True)
@click.option("--as-stored", is_flag=True)
def predict(settings: tuple[str, ...], **arguments: Any) -> None:
    """Apply a finetuned model: classes and numbers give a table, and segmentation a map of each image.

    A map has its image's size and georeference. Scenes of any size are read in strips. The same command again resumes.
    For files whose bands have no names, --channels names them all in order.

    \b
    Examples:
      icvit predict --weights runs/classifier --data shards/cells --out cells.csv
      icvit predict --weights runs/crops --data scene.tif --out map.tif
    """
    from icvit.commands.predict import predict
    from icvit.hardware import pick_device

    pick_device()
    predict(*settings, **arguments)


@click.command()
@click.argument("path")
@click.option("--checksums", is_flag=True, help="For shards: read and verify every sample.")
@click.option("--sheet", metavar="FILE.png", help="For shards: draw some samples, and augmented views of one.")
@options.as_json
def inspect(as_json: bool, **arguments: Any) -> None:
    """Describe shards, weights or a run.

    \b
    Example:
      icvit inspect shards/cells --sheet cells.png
    """
    from icvit.commands.inspect import inspect, print_report

    (options.print_json if as_json else print_report)(inspect(**arguments))


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...|TABLE.parquet")
@click.option("--out", required=True, metavar="FILE.html", help="The page to write.")
@click.option(
    "--data", multiple=True, metavar="D", help="The images to draw on.  [default: each run's or the table's own]"
)
@click.option("--size", type=int, metavar="N", help="Give the models images of N pixels a side.  [default: as trained]")
@click.option("--pictures", type=int, metavar="N", help="For a table: picture up to N rows.  [default: 20 MB of them]")
def report(runs: tuple[str, ...], **arguments: Any) -> None:
    """Write one HTML page of curves, scores and pictures of what a model sees.

    Several runs share their charts. With --data, a RUN may be any weights. A table from `embed` or `profile` gives
    a page on which to explore its cells or profiles.

    \b
    Examples:
      icvit report runs/cells runs/classifier --out report.html
      icvit report cells.parquet --out cells.html
    """
    from icvit.commands.report import report

    report(*runs, **arguments)


COMMANDS = [inspect, export, embed, predict, report]
