"""Opening whatever the user names as data."""

from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from icvit.console import say, speaks
from icvit.data import storage
from icvit.data.shards import FORMAT_VERSION, MANIFEST, Source
from icvit.errors import UserError, require
from icvit.files import Addresses, cache_folder, each_address, write_text
from icvit.packing import cache
from icvit.packing.entries import Entry, digest
from icvit.packing.listings.dispatch import list_source, source_name
from icvit.packing.options import Options
from icvit.packing.ownership import STAGING
from icvit.packing.pack import pack
from icvit.packing.reader import READING_VERSION


def open_sources(addresses: Addresses) -> list[Source]:
    """The sources at `addresses`: shard folders, folders of them, or images, which are packed into the cache."""
    sources: list[Source] = []
    for address in each_address(addresses):
        path = Path(address).expanduser()
        packed = _open_remote(address) if storage.is_remote(address) else open_shards(path)
        for source in packed or [open_cached(path, list_source(path), Options())]:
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
        sources.append(_checked(open_leased(str(folder.absolute()))))
    return sources


def open_leased(address: str) -> Source:
    """One shard folder. If it lies in the cache, it stays there while it is open."""
    folder, cached, lease = Path(address).resolve(), cache_folder() / "shards", cache.Lease()
    if folder.parent == cached.resolve():
        lease.add(cached / folder.name)
    source = Source(address)
    source.lease = lease
    return source


def _open_remote(address: str) -> list[Source]:
    address = address.rstrip("/")
    if storage.exists(f"{address}/{MANIFEST}"):
        return [_checked(Source(address))]
    folders = []
    for folder in storage.subfolders(address):
        if storage.exists(f"{folder}/{MANIFEST}"):
            folders.append(folder)
        elif f"{folder}/index" in storage.subfolders(folder):
            raise UserError(f"{folder} has no {MANIFEST}, so its copying did not finish. Copy it again.")
    require(folders, f"{address} has no {MANIFEST}. Check the address: remote data must be packed by `icvit shards`.")
    return [_checked(Source(folder)) for folder in folders]


def _checked(source: Source) -> Source:
    if speaks():  # hundreds of processes need not each ask for thousands of files
        source.check_files()
    return source


def _holds_shards(folder: Path) -> bool:
    """Other programs write a manifest.json too, beside images."""
    return (
        (folder / STAGING).is_dir()
        or any(folder.glob("index/*-??????.parquet"))
        or ((folder / MANIFEST).is_file() and any(folder.glob("*-??????.tar")))
    )


def open_cached(source: Path, entries: list[Entry], options: Options, classes: bool = False) -> Source:
    """Changed files get a new folder, because a running job may be reading the old one. If none is, that goes."""
    name, stamps = source_name(source), [entry.stamp() for entry in entries]
    asked = str(source.resolve()), name, *([options, classes] if classes or options != Options() else [])
    out = cache_folder() / "shards" / digest(FORMAT_VERSION, READING_VERSION, *asked, stamps)
    lease, origin = cache.Lease(), digest(*asked)
    lease.add(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(out.with_suffix(".lock")):
        if not (out / MANIFEST).exists():
            say(f"Packing {source} into {out}")
            write_text(out.with_suffix(".from"), origin)
            cache.make_room(outdated=_copies_of(origin, out.parent))
            try:
                # With another fingerprint, a run that the first release began on these images could not resume.
                pack(entries, out, name, options, classes=classes, as_released=True)
            except UserError as error:
                raise UserError(f"{error}\nTo give packing options, run: icvit shards {source} --out DIR") from error
            cache.make_room()
    return open_shards(out)[0]


def _copies_of(origin: str, folder: Path) -> set[Path]:
    copies = set()
    for note in folder.glob("*.from"):
        with suppress(OSError):  # it has just been evicted
            copies |= {note.with_suffix("")} if note.read_bytes() == origin.encode() else set()
    return copies
