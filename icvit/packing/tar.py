"""Writes a tar as webdataset does. Importing that would load torch, for a second and 0.5 GB in each worker."""

import os
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from icvit.files import atomic

FLUSHED_BYTES = 2**23


class Tar:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size, self.flushed = file, 0, 0

    def add(self, name: str, content: bytes) -> int:
        """Return where the content begins. A member is a header block, then its bytes padded to whole blocks."""
        header = tarfile.TarInfo(name)
        header.size, header.mode, header.uname, header.gname = len(content), 0o444, "bigdata", "bigdata"
        self._write(header.tobuf(tarfile.USTAR_FORMAT))
        offset = self.size
        self._write(content)
        self._write(bytes(-self.size % tarfile.BLOCKSIZE))
        if self.size - self.flushed > FLUSHED_BYTES:
            self._flush()
        return offset

    def end(self) -> None:
        self._write(bytes(2 * tarfile.BLOCKSIZE))
        self._write(bytes(-self.size % tarfile.RECORDSIZE))

    def _write(self, content: bytes) -> None:
        self.size += self.file.write(content)

    def _flush(self) -> None:
        """The disk then writes while we compress, and the kernel reuses the pages that are on it already."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.flushed = self.size


@contextmanager
def writing_tar(path: Path) -> Iterator[Tar]:
    with atomic(path) as partial, partial.open("wb", buffering=2**20) as file:
        yield (tar := Tar(file))
        tar.end()
