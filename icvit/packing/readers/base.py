"""The interface of an image format, and the arrays that it opens."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from icvit import plugins
from icvit.errors import require
from icvit.packing import limits
from icvit.packing.placement import UNSTATED, Placement

Selection = tuple[slice, ...]  # one slice for each axis, with its start and stop given and within bounds


@dataclass(frozen=True)
class Raster:
    """An array in the order it is stored in, known from its header. Only `read` decodes pixels."""

    axes: str  # C and S are channels; Z, T, Y, X; N for separate images; any other letter is unknown
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Selection], np.ndarray]
    channels: tuple[str, ...] = ()
    nodata: float | None = None
    part: str = ""  # tells apart the images of one file
    placement: Placement = UNSTATED


class Reader:
    """An image format."""

    name: str
    suffixes: tuple[str, ...] = ()  # of the files in a folder that are listed
    signatures: tuple[bytes, ...] = ()  # what its files begin with

    def recognises(self, path: Path, head: bytes) -> bool:
        """By the first bytes of a file, whatever its name. `head` is empty for a folder."""
        return head.startswith(self.signatures)

    def open(self, path: Path) -> AbstractContextManager[list[Raster]]:
        """The images that the file holds, from its headers alone."""
        raise NotImplementedError


@cache
def readers() -> list[Reader]:
    """The user's come first, so that they can take over a kind of TIFF."""
    found = plugins.implementations(Reader).values()
    return [reader() for reader in sorted(found, key=lambda reader: reader.__module__.startswith("icvit."))]


@cache
def image_suffixes() -> tuple[str, ...]:
    return tuple(suffix for reader in readers() for suffix in reader.suffixes)


def check_decodable(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse a block of a file that cannot be read in windows and is too large to hold."""
    require(
        math.prod(shape) * dtype.itemsize <= limits.DECODED_BYTES,
        f"{' x '.join(map(str, shape))} values are compressed as one block, above the limit of "
        f"{limits.DECODED_BYTES >> 20} MiB. Save it as a tiled TIFF.",
    )
