"""Images in: packing a source, and opening whatever the user names as data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from icvit.console import say
from icvit.data.packing.entries import digest
from icvit.data.packing.listings import list_source, source_name
from icvit.data.packing.options import SPLITS, Options, parse_channels, parse_reduce, parse_split
from icvit.data.packing.pack import STAGING, pack
from icvit.data.shards import FORMAT_VERSION, MANIFEST, Source
from icvit.errors import UserError, require
from icvit.files import cache_folder


def shards(
    source: str | Path,
    out: str | Path,
    *,
    channels: str | Sequence[str] | None = None,
    axes: str | None = None,
    reduce: str | None = None,
    tile: int | None = None,
    crop: int | None = None,
    pattern: str | None = None,
    upsample: bool = False,
    nodata: float | None = None,
    split: str | None = None,
    group: str | None = None,
    remap: str | None = None,
    name: str | None = None,
    seed: int = 0,
    append: bool = False,
    overwrite: bool = False,
    skip_bad: bool = False,
    workers: int | None = None,
) -> Source:
    """Pack an image, a folder or a table into the shard folder `out`. The options are those of `icvit shards`."""
    source, out = Path(source).expanduser(), Path(out).expanduser()
    require(not (append and overwrite), "--append keeps a set and --overwrite replaces it. Give one of them.")
    require(not out.is_file(), f"--out {out} is a file. Name a folder.")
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
    )
    entries = list_source(source, pattern, group, centres=crop is not None, remap=remap)
    name = name or (Source(str(out)).name if append and (out / MANIFEST).exists() else out.resolve().name)
    with _alone_in(out):
        packed = pack(
            entries, out, name, options, append=append, overwrite=overwrite, skip_bad=skip_bad, workers=workers
        )
    counts = ", ".join(f"{packed.count(split):,} {split}" for split in SPLITS if packed.count(split))
    say(f"{out} holds {counts} samples with the channels {', '.join(packed.channel_names)}.")
    return packed


def open_sources(addresses: Sequence[str]) -> list[Source]:
    """The sources at `addresses`: shard folders, folders of them, or images, which are packed into the cache."""
    sources: list[Source] = []
    for address in addresses:
        path = Path(address).expanduser()
        for source in open_shards(path) or [_cached(path)]:
            taken = {earlier.name for earlier in sources}
            names = (source.name, *(f"{source.name}-{number}" for number in range(2, len(taken) + 2)))
            source.name = next(name for name in names if name not in taken)
            sources.append(source)
    return sources


def open_shards(path: Path) -> list[Source]:
    """The shard folder at `path`, or those directly inside it. Empty if it is neither."""
    if not path.is_dir():
        return []
    inside = (child for child in sorted(path.iterdir()) if child.is_dir() and not child.name.startswith("."))
    folders = [path] if _holds_shards(path) else [child for child in inside if _holds_shards(child)]
    sources = []
    for folder in folders:
        require(
            (folder / MANIFEST).exists(),
            f"{folder} has no {MANIFEST}, so its packing or copying did not finish. Run that command again.",
        )
        sources.append(Source(str(folder.absolute())))
        sources[-1].check_files()
    return sources


def _holds_shards(folder: Path) -> bool:
    """Other programs write a manifest.json too, beside images."""
    return (
        (folder / STAGING).is_dir()
        or any(folder.glob("index/*-??????.parquet"))
        or ((folder / MANIFEST).is_file() and any(folder.glob("*-??????.tar")))
    )


def _cached(source: Path) -> Source:
    """Changed files get a new folder, because a running job may be reading the old one."""
    entries, name = list_source(source), source_name(source)
    out = (
        cache_folder()
        / "shards"
        / digest(FORMAT_VERSION, str(source.resolve()), name, [entry.stamp() for entry in entries])
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(out.with_suffix(".lock")):
        if not (out / MANIFEST).exists():
            say(f"Packing {source} into {out}")
            try:
                pack(entries, out, name, Options())
            except UserError as error:
                raise UserError(f"{error}\nTo give packing options, run: icvit shards {source} --out DIR") from error
    return open_shards(out)[0]


@contextmanager
def _alone_in(out: Path) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock", timeout=0):
            yield
    except Timeout:
        raise UserError(f"Another process is packing into {out}. Wait for it, or choose another --out.") from None
