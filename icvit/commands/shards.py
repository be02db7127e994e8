"""`icvit shards`: images in, a shard folder out."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from icvit.console import say
from icvit.data.shards import MANIFEST, Source
from icvit.errors import UserError, require, suggest
from icvit.packing import left_out
from icvit.packing.benchmarks import FORMATS
from icvit.packing.entries import Entry
from icvit.packing.listings import plate_maps
from icvit.packing.listings.dispatch import grouped, list_source
from icvit.packing.listings.objects import list_objects
from icvit.packing.listings.target_column import with_targets
from icvit.packing.options import SPLITS, Options, parse_channels, parse_ignore, parse_reduce, parse_split
from icvit.packing.ownership import STAGING, own_files
from icvit.packing.pack import pack

ALWAYS = ("source", "out", "format", "seed", "overwrite", "workers", "dry_run")  # the options that every format takes


def shards(
    source: str | Path,
    out: str | Path | None = None,
    *,
    format: str | None = None,
    channels: str | Sequence[str] | None = None,
    axes: str | None = None,
    reduce: str | None = None,
    tile: int | None = None,
    crop: int | None = None,
    objects: str | None = None,
    blank: str | None = None,
    join: str | Path | None = None,
    pattern: str | None = None,
    upsample: bool = False,
    nodata: float | None = None,
    as_stored: bool = False,
    target: str | None = None,
    ignore: float | None = None,
    binary: bool = False,
    classes: bool = False,
    split: str | None = None,
    group: str | None = None,
    remap: str | None = None,
    name: str | None = None,
    seed: int = 0,
    append: bool = False,
    overwrite: bool = False,
    skip_bad: bool = False,
    workers: int | None = None,
    dry_run: bool = False,
) -> Source | list[Source] | dict[str, Any]:
    """Pack an image, a folder or a table into the shard folder `out`. The options are those of `icvit shards`.

    The formats chammi and chammi75 give a list of sources, each in a folder of its own within `out`. A dry run
    writes nothing, and gives what it found as `{"sources": [...]}`.
    """
    given = [option for option, value in locals().items() if value is not None and value is not False]
    source, out = Path(source).expanduser(), None if out is None else Path(out).expanduser()
    require(out or dry_run, "Name the shard folder to write, with --out.")
    require(not (append and overwrite), "--append keeps a set and --overwrite replaces it. Give one of them.")
    require(not (out and out.is_file()), f"--out {out} is a file. Name a folder.")
    options = Options(
        channels=parse_channels(channels),
        axes=axes.upper() if axes else None,
        reduce=parse_reduce(reduce),
        tile=tile,
        crop=crop,
        nodata=nodata,
        upsample=upsample or pattern == "band",
        split=parse_split(split),
        seed=seed,
        target=target,
        ignore=parse_ignore(ignore),
        binary=binary,
        objects=objects,
        blank=blank,
        as_stored=as_stored,
    )

    common = {"append": append, "overwrite": overwrite, "by_wells": group is None, "classes": classes or bool(format)}

    def finished(entries: list[Entry]) -> list[Entry]:
        if objects:
            entries = list_objects(entries, options, source, remap, 0 if dry_run else workers)
        return with_targets(entries, options, source, remap)

    def listings() -> Iterator[tuple[str, list[Entry], Options]]:
        """Each source's folder within `out`, its entries before they are `finished`, and its options."""
        if format is None:
            entries = list_source(
                source, pattern, centres=crop is not None and not objects, remap=remap, planes=bool(reduce)
            )
            entries = plate_maps.join(entries, Path(join).expanduser(), skip_bad) if join else entries
            yield "", grouped(entries, group), options
        for part, entries in _list_format(format, source, given) if format else ():
            require(not (part and out and (out / MANIFEST).exists()), f"{out} holds another set. Choose another --out.")
            own = options if format == "webdataset" else replace(options, as_stored=True)  # as they were published
            yield part, grouped(entries, group), _with_default_split(own, format, entries)

    if dry_run:
        from icvit.commands.preview_shards import preview

        with left_out.counting() as passed_over:
            found = list(listings())
        listed = ((part, entries if objects else finished(entries), own) for part, entries, own in found)
        expand = finished if objects else None
        previews = [preview(entries, out and out / part, own, expand, **common) for part, entries, own in listed]
        return {"sources": [each | {"left_out": each.get("left_out", {}) | passed_over} for each in previews]}
    assert out
    sources, published = [], format is not None and "split" not in FORMATS[format].options
    for part, entries, own in listings():
        if part and not (out / part / MANIFEST).exists():  # the sources packed so far must not pass for all of them
            (out / STAGING).mkdir(parents=True, exist_ok=True)
        modes = common | {"skip_bad": skip_bad, "published": published}
        sources.append(_pack_into(out / part, finished(entries), name, own, modes, workers))
        if not part:
            return sources[0]
    shutil.rmtree(out / STAGING, ignore_errors=True)
    return sources


def _pack_into(
    folder: Path, entries: list[Entry], name: str | None, options: Options, modes: dict[str, bool], workers: int | None
) -> Source:
    kept = not modes["overwrite"] and folder / MANIFEST in own_files(folder)
    kept_name = Source(str(folder)).name if kept else folder.resolve().name
    with _alone_in(folder):
        packed = pack(entries, folder, name or kept_name, options, **modes, workers=workers)
    counts = ", ".join(f"{packed.count(split):,} {split}" for split in SPLITS if packed.count(split))
    say(f"{folder} holds {counts} samples with the channels {', '.join(packed.channel_names)}.")
    if packed.manifest.target:
        say(f"Its target is {packed.manifest.target}.")
    return packed


def _list_format(format: str, source: Path, given: list[str]) -> Iterable[tuple[str, list[Entry]]]:
    require(format in FORMATS, f"--format {format} is not known. {suggest(format, FORMATS)}")
    require(source.exists(), f"{source} does not exist. Name the folder of the download.")
    refused = [f"--{option.replace('_', '-')}" for option in given if option not in (*ALWAYS, *FORMATS[format].options)]
    require(not refused, f"--format {format} sets its own rows and layout, and takes no {', '.join(refused)}.")
    return FORMATS[format].listing(source)


def _with_default_split(options: Options, format: str | None, entries: list[Entry]) -> Options:
    shares = FORMATS[format].default_split if format else None
    if not shares or options.split or entries[0].split:
        return options
    say(f"The download names no splits, so whole groups are dealt as by --split {shares}.")
    return replace(options, split=parse_split(shares))


@contextmanager
def _alone_in(out: Path) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock", timeout=0):
            yield
    except Timeout:
        raise UserError(f"Another process is packing into {out}. Wait for it, or choose another --out.") from None
