"""Where icvit keeps things, and how it writes them safely."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from icvit.errors import require


def cache_folder() -> Path:
    return Path(os.environ.get("ICVIT_CACHE") or "~/.cache/icvit").expanduser()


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
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def check_format(where: object, found: int, newest: int) -> None:
    require(
        found <= newest,
        f"{where} has format version {found}, and this icvit reads up to {newest}. Upgrade icvit to open it.",
    )
