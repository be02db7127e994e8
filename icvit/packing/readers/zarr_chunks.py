"""Chunks that a Zarr array lacks. Zarr leaves out empty ones, so one that was lost in copying reads as empty too."""

import itertools
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from icvit.errors import require
from icvit.packing.fills import is_a_region
from icvit.packing.readers.base import Selection

EXAMINED_CHUNKS = 8


def has_chunks(folder: Path) -> bool:
    return any(name[0].isdecimal() or name.startswith("c.") for _, _, names in os.walk(folder) for name in names)


class Chunks:
    def __init__(self, array: Any, folder: Path, smaller_levels: list[Path]) -> None:
        self.array, self.folder, self.smaller_levels = array, folder, smaller_levels
        self.sides = array.shards or array.chunks

    def check(self, selection: Selection) -> None:
        absent = next((cell for cell in self._cells(selection) if not self._file(cell).exists()), None)
        require(
            absent is None or self._is_sparse,
            f"it lacks chunks, such as {absent and self._file(absent)}, and seems half copied. Copy it again. If those "
            f"parts were never imaged, pass --nodata {self.array.fill_value or 0}; if they are black, --as-stored.",
        )

    @cached_property
    def _is_sparse(self) -> bool:
        """Empty areas reach into the chunks that are stored. And a copy that stopped lacks the smaller levels."""
        whole = tuple(slice(0, size) for size in self.array.shape)
        stored = (cell for cell in self._cells(whole) if self._file(cell).exists())
        examined = itertools.islice(stored, EXAMINED_CHUNKS)
        return any(map(self._has_empty_area, examined)) and all(map(has_chunks, self.smaller_levels))

    def _has_empty_area(self, cell: tuple[int, ...]) -> bool:
        """And not only the scattered zeros of a dim image."""
        corner = np.multiply(cell, self.sides)
        pixels = self.array[tuple(slice(at, at + side) for at, side in zip(corner, self.array.chunks, strict=True))]
        return is_a_region(np.isclose(pixels, self.array.fill_value or 0, rtol=0, atol=0, equal_nan=True))

    def _cells(self, selection: Selection) -> Iterator[tuple[int, ...]]:
        spans = zip(selection, self.sides, strict=True)
        return itertools.product(*(range(part.start // side, -(-part.stop // side)) for part, side in spans))

    def _file(self, cell: tuple[int, ...]) -> Path:
        return self.folder / self.array.metadata.encode_chunk_key(cell)
