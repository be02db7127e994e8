"""`icvit shards`: images in, a shard folder out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from icvit.console import say
from icvit.data.packing.listings import list_source
from icvit.data.packing.options import SPLITS, Options, parse_channels, parse_reduce, parse_split
from icvit.data.packing.pack import pack
from icvit.data.shards import MANIFEST, Source
from icvit.errors import UserError, require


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


@contextmanager
def _alone_in(out: Path) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock", timeout=0):
            yield
    except Timeout:
        raise UserError(f"Another process is packing into {out}. Wait for it, or choose another --out.") from None
