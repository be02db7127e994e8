"""Bytes from where shards are stored: a path, or any fsspec address. Nothing else opens a shard."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from icvit.errors import UserError, require

Result = TypeVar("Result")

RETRY_SECONDS = (0.1, 1, 5, 20)  # a run of days will meet a dropped connection


def is_remote(address: str) -> bool:
    return "://" in address and re.match(r"[a-zA-Z][\w+]+(://|::)", address) is not None


def read_all(address: str) -> bytes:
    if is_remote(address):
        return _remote(address, lambda files, path: bytes(files.cat_file(path)))
    return Path(address).read_bytes()


def read_range(address: str, offset: int, size: int) -> bytes:
    if is_remote(address):
        content = _remote(address, lambda files, path: bytes(files.cat_file(path, start=offset, end=offset + size)))
        require(len(content) <= size, f"The server of {address} ignores range requests. Use one that answers them.")
        return content
    with open(address, "rb", buffering=0) as file:  # noqa: PTH123  (a Path takes as long as the read)
        file.seek(offset)
        return file.read(size)


def size(address: str) -> int:
    if is_remote(address):
        return _remote(address, lambda files, path: int(files.size(path) or 0))
    return Path(address).stat().st_size


def exists(address: str) -> bool:
    """Of a small file. fsspec's own test would also say no for a server that is down or refuses."""
    try:
        read_all(address)
    except FileNotFoundError:
        return False
    return True


def subfolders(address: str) -> list[str]:
    """Of a remote folder, where its server lists them."""
    try:
        entries = _remote(f"{address}/", lambda files, path: list(files.ls(path, detail=True)))
    except FileNotFoundError:
        return []
    names = {entry["name"].rstrip("/").rpartition("/")[2] for entry in entries if entry["type"] == "directory"}
    return [f"{address}/{name}" for name in sorted(names) if not name.startswith(".")]


def _remote(address: str, request: Callable[[Any, str], Result]) -> Result:
    import fsspec

    try:
        files, path = fsspec.core.url_to_fs(address)  # fsspec keeps one connection pool for each process
    except (ImportError, ValueError, TypeError) as error:
        raise UserError(f"Cannot open {address} ({error}). For S3 and HTTP: pip install aiohttp s3fs") from error
    pauses = iter(RETRY_SECONDS)
    while True:
        try:
            return request(files, path)
        except FileNotFoundError:
            raise
        except Exception as error:  # each file system has errors of its own
            pause = None if _is_refusal(error) else next(pauses, None)
            if pause is None:
                raise UserError(
                    f"Could not read {address} ({type(error).__name__}: {error}). "
                    "Check the address, the network and your credentials."
                ) from error
            time.sleep(pause)


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403)
