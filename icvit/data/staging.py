"""Copies of shards on a node's own disk, made at their first read and shared by the node's processes.

Nothing is evicted. Training goes round and round its shards, so a full stage saves most by keeping what it has.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from icvit.data import storage
from icvit.files import budget

FOLDER_VARIABLE, SIZE_VARIABLE = "ICVIT_STAGE", "ICVIT_STAGE_GB"
DEFAULT_GB = 100
CHUNK_BYTES = 2**24

_turned_away: set[str] = set()  # copies for which this process has found no room


def nearest(address: str, name: str, size: int) -> str:
    """Where to read the file at `address`. `name` must change with its content."""
    folder = os.environ.get(FOLDER_VARIABLE)
    if not folder:
        return address
    copy = Path(folder).expanduser() / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.staged"
    if not (copy.exists() or str(copy) in _turned_away):
        copy.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # the node's other users may not read these images
        with suppress(Timeout), FileLock(copy.with_suffix(".lock"), timeout=0):  # while another copies, read the origin
            if not (copy.exists() or _stage(address, copy, size)):
                _turned_away.add(str(copy))
    return str(copy) if copy.exists() else address


def _stage(address: str, copy: Path, size: int) -> bool:
    partial = copy.with_suffix(".staging")
    try:
        with FileLock(copy.with_name(".room")):
            partial.unlink(missing_ok=True)  # left by a kill
            if _used(copy.parent) + size > budget(SIZE_VARIABLE, DEFAULT_GB):
                return False
            with partial.open("wb") as file:
                file.truncate(size)  # so that the others count it from now on
        with partial.open("rb+") as file:
            for offset in range(0, size, CHUNK_BYTES):
                file.write(storage.read_range(address, offset, CHUNK_BYTES))
        with FileLock(copy.with_name(".room")):
            partial.replace(copy)
    except OSError:  # the disk is smaller than the cap
        partial.unlink(missing_ok=True)
        return False
    return True


def _used(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir() if path.suffix in (".staged", ".staging"))
