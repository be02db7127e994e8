"""Bytes from where shards are stored: a path, or any fsspec address. Nothing else opens a shard."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import tenacity

from icvit.errors import UserError, require

Result = TypeVar("Result")

TRIES = 5  # a run of days will meet a dropped connection
BACKOFF = tenacity.wait_exponential(multiplier=0.1, exp_base=6)  # 26 seconds in all
LONGEST_PAUSE_SECONDS = 120  # whatever a server asks for


def is_remote(address: str) -> bool:
    return "://" in address and re.match(r"[a-zA-Z][\w+]+(://|::)", address) is not None


def read_all(address: str) -> bytes:
    if is_remote(address):
        return _remote(address, lambda files, path: bytes(files.cat_file(path)))
    return Path(address).read_bytes()


def read_range(address: str, offset: int, size: int) -> bytes:
    if is_remote(address):
        content = _remote(address, lambda files, path: _fetch(files, path, offset, size))
        require(len(content) <= size, f"The server of {address} ignores range requests. Use one that answers them.")
        return content
    with open(address, "rb", buffering=0) as file:  # noqa: PTH123  (a Path takes as long as the read)
        file.seek(offset)
        return file.read(size)


def has_size(address: str, size: int) -> bool:
    if not is_remote(address):
        return Path(address).stat().st_size == size
    stated = _remote(address, lambda files, path: files.size(path))
    # A server that compresses or streams its answers states none. A read past the end then gives one byte.
    return len(read_range(address, size - 1, 2)) == 1 if stated is None else bool(stated == size)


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
    files, path = _file_system(address)
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass), stop=tenacity.stop_after_attempt(TRIES), wait=_pause, reraise=True
    )
    try:
        return retrying(request, files, path)
    except Exception as raised:  # each file system has errors of its own
        if isinstance(error := _cause(raised), FileNotFoundError):
            raise
        remedy = "Check the address, the network and your credentials."
        if _status(error) in (429, 502, 503, 504):
            remedy = "The server is busy or down: try again later."
        raise UserError(f"Could not read {address} ({type(error).__name__}: {error}). {remedy}") from error


def _file_system(address: str) -> tuple[Any, str]:
    import fsspec

    options = {}
    for protocol in re.findall(r"\b(https?)://", address):  # aiohttp follows http_proxy and no_proxy only if told to
        own = fsspec.config.conf.get("http", {}) | fsspec.config.conf.get(protocol, {})
        options[protocol] = {"client_kwargs": {"trust_env": True} | own.get("client_kwargs", {})}
    try:
        return fsspec.core.url_to_fs(address, **options)  # fsspec keeps one connection pool for each process
    except (ImportError, ValueError, TypeError) as error:
        raise UserError(f"Cannot open {address} ({error}). For S3 and HTTP: pip install aiohttp s3fs") from error


def _fetch(files: Any, path: str, offset: int, size: int) -> bytes:
    from fsspec import AbstractFileSystem

    # A file system without a ranged read of its own, such as hf://, opens the file and would read megabytes ahead.
    opens = not files.async_impl and type(files).cat_file is AbstractFileSystem.cat_file
    try:
        return bytes(files.cat_file(path, start=offset, end=offset + size, **{"cache_type": "none"} if opens else {}))
    except Exception as error:
        if _status(error) == 416:  # the file ends before the range begins
            return b""
        raise


def _cause(error: BaseException) -> BaseException:
    """fsspec reports whatever goes wrong in asking an HTTP server for a size as a missing file."""
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
    from_http = isinstance(cause, TimeoutError) or type(cause).__module__.startswith("aiohttp")
    return cause if cause and from_http and _status(cause) != 404 else error


def _status(error: BaseException) -> int | None:
    """As aiohttp gives it, or the hub's client."""
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)


def _may_pass(raised: BaseException) -> bool:
    """A missing file and a refusal would be the same next time, and Ctrl-C is no fault."""
    error = _cause(raised)
    lasting = isinstance(error, FileNotFoundError | PermissionError) or _status(error) in (401, 403, 407)
    return isinstance(error, Exception) and not lasting


def _pause(state: tenacity.RetryCallState) -> float:
    """In seconds: ever longer, and at least as long as the server asks."""
    raised = state.outcome.exception() if state.outcome else None
    assert raised is not None
    error = _cause(raised)
    asked = (getattr(getattr(error, "response", error), "headers", None) or {}).get("Retry-After", "")
    return max(BACKOFF(state), min(int(asked), LONGEST_PAUSE_SECONDS) if asked.isdecimal() else 0)
