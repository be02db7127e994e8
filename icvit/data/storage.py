"""Bytes from where shards are stored. Nothing else opens a shard."""

from pathlib import Path


def read_all(address: str) -> bytes:
    return Path(address).read_bytes()


def read_range(address: str, offset: int, size: int) -> bytes:
    with Path(address).open("rb", buffering=0) as file:
        file.seek(offset)
        return file.read(size)
