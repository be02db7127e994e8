"""Writes a tar as webdataset does. Importing that would load torch, for a second and 0.5 GB in each worker."""

import mmap
import os
import sys
import tarfile
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from icvit.files import atomic

if sys.platform == "linux":
    import fcntl

CHUNK_BYTES = 2**22


class Tar:
    def __init__(self, write: Callable[[bytes], object]) -> None:
        self.write, self.size = write, 0

    def add(self, name: str, content: bytes) -> int:
        """Return where the content begins. A member is a header block, then its bytes padded to whole blocks."""
        header = tarfile.TarInfo(name)
        header.size, header.mode, header.uname, header.gname = len(content), 0o444, "bigdata", "bigdata"
        offset = self.size + tarfile.BLOCKSIZE
        self._write(header.tobuf(tarfile.USTAR_FORMAT), content, bytes(-len(content) % tarfile.BLOCKSIZE))
        return offset

    def end(self) -> None:
        self._write(bytes(2 * tarfile.BLOCKSIZE))
        self._write(bytes(-self.size % tarfile.RECORDSIZE))

    def _write(self, *contents: bytes) -> None:
        for content in contents:
            self.write(content)
            self.size += len(content)


class _ChunkedFile:
    """A thread writes one chunk while the next fills, and past the page cache, which costs a fifth of packing."""

    def __init__(self, descriptor: int, thread: Executor) -> None:
        self.descriptor, self.thread = descriptor, thread
        # Direct writes need memory that begins at a page.
        self.filling, self.spare = (mmap.mmap(-1, CHUNK_BYTES, access=mmap.ACCESS_COPY) for _ in range(2))
        self.writing: Future[None] | None = None

    def write(self, content: bytes) -> None:
        rest = memoryview(content)
        while rest:
            rest = rest[self.filling.write(rest[: CHUNK_BYTES - self.filling.tell()]) :]
            if self.filling.tell() == CHUNK_BYTES:
                self._hand_over()

    def finish(self) -> None:
        self._hand_over()
        self._wait()

    def _hand_over(self) -> None:
        self._wait()
        self.writing = self.thread.submit(self._write_out, memoryview(self.filling)[: self.filling.tell()])
        self.filling, self.spare = self.spare, self.filling
        self.filling.seek(0)

    def _wait(self) -> None:
        if self.writing:
            self.writing.result()

    def _write_out(self, rest: memoryview) -> None:
        while rest:
            if sys.platform == "linux":
                with suppress(OSError):  # not every file system has direct writes, which take whole blocks only
                    fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_DIRECT if len(rest) == CHUNK_BYTES else 0)
            rest = rest[os.write(self.descriptor, rest) :]


@contextmanager
def writing_tar(path: Path) -> Iterator[Tar]:
    with atomic(path) as partial, partial.open("wb", buffering=0) as file, ThreadPoolExecutor(1) as thread:
        chunks = _ChunkedFile(file.fileno(), thread)
        yield (tar := Tar(chunks.write))
        tar.end()
        chunks.finish()
