"""Where icvit keeps things, and how it writes them safely."""

import csv
import hashlib
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from icvit.errors import UserError, require

Addresses = str | Path | Sequence[str | Path]  # one, or several


def each_address(addresses: Addresses) -> list[str]:
    return [str(addresses)] if isinstance(addresses, str | Path) else [str(address) for address in addresses]


def address_digest(address: str | Path) -> str:
    """Marks an output as made from `address`, however that is spelled, without giving the path away."""
    local = Path(address).expanduser()
    return hashlib.sha256(os.fsencode(local.resolve() if local.exists() else address)).hexdigest()[:16]


def cache_folder() -> Path:
    return Path(os.environ.get("ICVIT_CACHE") or "~/.cache/icvit").expanduser()


def budget(variable: str, default_gb: float) -> float:
    """In bytes."""
    text = os.environ.get(variable) or default_gb
    try:
        return float(text) * 1e9
    except ValueError:
        raise UserError(f"{variable}={text} is not a number. Give gigabytes, such as 200.") from None


def require_writable(path: Path) -> None:
    folder = next(parent for parent in (path, *path.absolute().parents) if parent.is_dir())
    blocker = next((parent for parent in path.absolute().parents if parent.is_file()), None)
    require(blocker is None, f"Cannot write {path}: {blocker} is a file. Choose another place.")
    require(os.access(folder, os.W_OK), f"Cannot write {path}: no permission in {folder}. Choose another place.")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write to. It replaces `path` once it is whole and on disk, and is removed on an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    """Put a rename on disk before the caller deletes what the new file succeeds."""
    with suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    def as_text(cell: object) -> object:
        """A spreadsheet would run a name such as `=1+1.tif`. A number with a sign, such as a longitude, stays."""
        formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if formula and not re.fullmatch(r"[+-][\d.,]+([eE][+-]?\d+)?", str(cell)) else cell

    with atomic(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(map(as_text, row) for row in rows)


def check_format(where: object, found: int, newest: int) -> None:
    require(
        found <= newest,
        f"{where} has format version {found}, and this icvit reads up to {newest}. Upgrade icvit to open it.",
    )
