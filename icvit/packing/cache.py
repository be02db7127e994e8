"""The cache of packed images and of features. It keeps to a budget by evicting what was used longest ago.

A job lists the entries that it reads in a lease, and holds the lease's lock until it ends. Those are never evicted.
"""

import os
import re
import shutil
import uuid
import weakref
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from icvit.data.shards import MANIFEST
from icvit.files import budget, cache_folder
from icvit.packing.ownership import STAGING, own_files

SIZE_VARIABLE, DEFAULT_GB = "ICVIT_CACHE_GB", 50
ENTRY = re.compile(r"shards/[0-9a-f]{16}|features/[0-9a-f]{32}\.safetensors")


class Lease:
    """Keeps entries in the cache for as long as this object lives."""

    def __init__(self) -> None:
        self.file = cache_folder() / "leases" / f"{uuid.uuid4().hex}.lease"

    def add(self, entry: Path) -> None:
        """Call this before looking for the entry, or writing it."""
        root = self.file.parent.parent
        with suppress(OSError), _cache_lock(root):  # from a read-only cache nothing can be evicted either
            if not self.file.exists():
                self.file.parent.mkdir(exist_ok=True)
                lock = FileLock(self.file.with_suffix(".lock"), thread_local=False)
                lock.acquire()
                weakref.finalize(self, _end, self.file, lock, os.getpid())
            with self.file.open("a", encoding="utf-8") as file:
                file.write(entry.relative_to(root).as_posix() + "\n")
            os.utime(entry)


def make_room(size: int = 0, outdated: Collection[Path] = ()) -> bool:
    """Evict the `outdated` entries, then others until `size` more bytes fit in the budget. Return whether they do."""
    root, allowed = cache_folder(), budget(SIZE_VARIABLE, DEFAULT_GB) - size
    with _cache_lock(root):
        entries = {path: _size(path) for path in root.glob("*/*") if ENTRY.fullmatch(path.relative_to(root).as_posix())}
        used, idle = sum(entries.values()), entries.keys() - _leased(root)
        for entry in sorted(idle, key=lambda entry: (entry not in outdated, entry.stat().st_mtime_ns)):
            if entry in outdated or used > allowed:
                with suppress(OSError):  # another user's, in a shared cache
                    _evict(entry)
                    used -= entries[entry]
    return used <= allowed


def _cache_lock(root: Path) -> FileLock:
    root.mkdir(parents=True, exist_ok=True)
    return FileLock(root / ".room")


def _end(file: Path, lock: FileLock, owner: int) -> None:
    if os.getpid() == owner:  # and not one of its forked workers
        file.unlink(missing_ok=True)
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


def _leased(root: Path) -> set[Path]:
    held: set[Path] = set()
    for file in root.glob("leases/" + "[0-9a-f]" * 32 + ".lease"):
        lock = FileLock(file.with_suffix(".lock"), timeout=0)
        try:
            lock.acquire()
        except (Timeout, PermissionError):
            with suppress(FileNotFoundError):  # it has just ended
                held |= {root / name for name in file.read_text(encoding="utf-8").splitlines()}
        else:
            _end(file, lock, os.getpid())  # its job was killed
    return held


def _size(entry: Path) -> int:
    size = 0
    for path in [entry] if entry.is_file() else entry.rglob("*"):
        with suppress(FileNotFoundError):  # another job is packing there
            size += path.stat().st_size if path.is_file() else 0
    return size


def _evict(entry: Path) -> None:
    if entry.is_file():
        entry.unlink()
        return
    own = own_files(entry)
    (entry / STAGING).mkdir(exist_ok=True)  # should this be cut off, the rest counts as an unfinished packing
    for path in sorted(own, key=lambda path: (path.name != MANIFEST, path.suffix == ".json")):  # the record last
        path.unlink()
    shutil.rmtree(entry / STAGING, ignore_errors=True)
    for leftover in (entry.with_suffix(".lock"), entry.with_suffix(".from")):
        leftover.unlink(missing_ok=True)
    for folder in (entry / "index", entry):
        with suppress(OSError):  # it holds something of the user's
            folder.rmdir()
