"""Uncompressed arrays: npy files, and the pixels of plain TIFFs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from icvit.errors import require
from icvit.packing.readers.base import CUT_SHORT, Raster, Reader, Selection

MAPPED_BYTES = 2**24


class Npy(Reader):
    name = "npy"
    suffixes, signatures = (".npy",), (b"\x93NUMPY",)

    @contextmanager
    def open(self, path: Path) -> Iterator[list[Raster]]:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        shape, dtype, offset = array.shape, array.dtype, array.offset
        column_major = not array.flags.c_contiguous

        def read(selection: Selection) -> np.ndarray:
            if column_major:
                return read_uncompressed(path, offset, shape[::-1], dtype, selection[::-1]).T
            return read_uncompressed(path, offset, shape, dtype, selection)

        yield [Raster("YX" if len(shape) == 2 else "Q" * len(shape), shape, dtype, read)]


def read_uncompressed(
    path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype, selection: Selection
) -> np.ndarray:
    """A window of the C-ordered array at `offset`. Mapped pages count as memory, so few are mapped at a time."""
    step = math.prod(shape[1:]) * dtype.itemsize  # bytes from one index of the first axis to the next
    first, rest = selection[0], selection[1:]
    count, start = first.stop - first.start, offset + first.start * step
    require(start + count * step <= path.stat().st_size, CUT_SHORT)
    window = tuple(part.stop - part.start for part in selection)
    if window[1:] == shape[1:]:
        return np.fromfile(path, dtype, math.prod(window), offset=start).reshape(window)
    pixels = np.empty(window, dtype)
    at_once = max(MAPPED_BYTES // step, 1)
    for index in range(0, count, at_once):
        block = pixels[index : index + at_once]
        if step > MAPPED_BYTES:
            block[0] = read_uncompressed(path, start + index * step, shape[1:], dtype, rest)
        else:
            block[:] = np.memmap(path, dtype, "r", start + index * step, (len(block), *shape[1:]))[:, *rest]
    return pixels
