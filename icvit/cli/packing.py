"""`icvit shards`."""

from typing import Any

import click

from icvit.console import stdout


@click.command()
@click.argument("source")
@click.option("--out", metavar="DIR", help="The shard folder to write.")
@click.option(
    "--format",
    type=click.Choice(["chammi", "chammi75", "jumpcp", "so2sat", "hpa", "webdataset"], case_sensitive=False),
    help="SOURCE is this benchmark as downloaded, or other people's tars.",
)
@click.option("--channels", metavar="A,B,C", help="Name all channels in order, or choose among their names.")
@click.option("--axes", metavar="ZCYX", help="The order of the stored axes, for files that do not state it.")
@click.option("--reduce", metavar="MODE", help="For Z and T: max, mean, middle or each. Per axis: z=max,t=each.")
@click.option("--tile", type=int, metavar="N", help="Cut images into N x N tiles, and leave out empty ones.")
@click.option("--crop", type=int, metavar="N", help="Cut N x N around the x and y of each row of a table.")
@click.option("--objects", metavar="COLUMN", help="With --crop: a column of masks, whose every object is a sample.")
@click.option(
    "--blank",
    type=click.Choice(["neighbours", "outside"]),
    help="With --objects: hide the others, or all but the object.",
)
@click.option("--join", metavar="TABLE", help="Add the columns of a plate map, matched on those that both tables have.")
@click.option(
    "--pattern",
    help="Join one file per channel: ch, c, w, wv, d, band, imagej, suffix, stain, folder, a regex or none.",
)
@click.option("--upsample", is_flag=True, help="Repeat the pixels of coarser channel files to match the finest.")
@click.option("--nodata", type=float, help="The value of missing pixels, in place of the one in the files.")
@click.option("--as-stored", is_flag=True, help="Keep the files' numbers: apply no scale, polarity, alpha or fill.")
@click.option("--target", metavar="COLUMN", help="What to predict: a column of numbers, or of label rasters' paths.")
@click.option("--ignore", type=float, metavar="VALUE", help="The target's value for unlabelled pixels or rows.")
@click.option("--binary", is_flag=True, help="Label rasters show objects, with any ids, against a background of 0.")
@click.option("--classes", is_flag=True, help="Labels are classes, though they look like measurements or instance ids.")
@click.option("--split", metavar="80,10,10", help="Draw train, val and test in these shares, by whole groups.")
@click.option(
    "--group", metavar="COLUMN", help="The columns whose rows stay in one split.  [default: group, and the well]"
)
@click.option("--remap", metavar="OLD=NEW", help="Replace the start of a table's paths.")
@click.option("--name", help="The name of the source.  [default: that of DIR]")
@click.option("--seed", default=0, show_default=True, help="For the shuffle and for --split.")
@click.option("--append", is_flag=True, help="Add new images to the set in DIR.")
@click.option("--overwrite", is_flag=True, help="Replace the set in DIR.")
@click.option("--skip-bad", is_flag=True, help="Leave out unreadable and mismatched images; list them in skipped.csv.")
@click.option("--workers", type=click.IntRange(min=0), metavar="N", help="Processes.  [default: one a core, up to 16]")
@click.option("--dry-run", is_flag=True, help="Show how the images would be read, and write nothing.")
def shards(source: str, out: str | None, **options: Any) -> None:
    """Pack an image, a folder, a CSV manifest or a benchmark into shards.

    In a folder, subfolders are labels and train, val and test folders are splits. A manifest has the column `path`,
    and may have `label`, `split`, `group` and `channels`. The same command again resumes an interrupted one.

    \b
    Examples:
      icvit shards manifest.csv --out data/cells
      icvit shards fields.csv --out data/screen --objects mask --crop 64 --join plate_map.csv
      icvit shards plate1/ --out data/plate1 --pattern w --tile 256
      icvit shards CHAMMI/ --out data/chammi --format chammi
    """
    from icvit.commands.shards import shards

    if isinstance(report := shards(source, out, **options), dict):
        from icvit.commands.preview_shards import print_preview

        print_preview(report, stdout)
        stdout.print("Nothing was written.")


COMMANDS: list[click.Command] = [shards]
