"""The interface of an image format, and the arrays that it opens."""

import hashlib
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from icvit import plugins
from icvit.errors import require
from icvit.packing import left_out, limits
from icvit.packing.placement import UNSTATED, Placement

Selection = tuple[slice, ...]  # one slice for each axis, with its start and stop given and within bounds
Found = TypeVar("Found")

CUT_SHORT = "the file is cut short. Copy it again."


@dataclass(frozen=True)
class Coding:
    """What a file's tags say that its numbers stand for."""

    scales: tuple[tuple[float, float], ...] = ()  # each channel's scale and offset
    inverted_bits: int = 0  # their number, where 0 is white
    colours: str = ""  # YCbCr, CMYK, CIELAB, ICCLAB, or the name of a palette
    alpha: bool = False  # the last channel is declared so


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
    coding: Coding = Coding()
    valid: Callable[[Selection], np.ndarray] | None = None  # a mask, which broadcasts to what `read` gives
    check: Callable[[Selection], None] | None = None  # refuses a window whose empty parts may have been lost
    begins_in: str = ""  # the first of its files, where that is not the one that was opened


class Reader:
    """An image format."""

    name: str
    suffixes: tuple[str, ...] = ()  # a file with one of these must be readable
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


def needs(format: str, modules: str, install: str | None = None) -> None:
    require(all(map(find_spec, modules.split())), f"{format} needs an extra. Run: pip install {install or modules}")


def remembered(describe: Callable[..., Found]) -> Callable[..., Found]:
    """For a function of a path that parses an index. A large file is opened once for each of its blocks."""

    @lru_cache(8)
    def described(stamp: object, *arguments: Any) -> tuple[Found, dict[str, int]]:
        with left_out.counting() as reasons:
            return describe(*arguments), reasons

    def recall(path: Path, *arguments: Any) -> Found:
        status = path.stat()
        found, reasons = described((status.st_ino, status.st_size, status.st_ctime_ns), path, *arguments)
        left_out.note(reasons)
        return found

    return recall


def part_name(number: int, count: int) -> str:
    return f"s{number}" if count > 1 else ""


def palette_name(colours: np.ndarray, length: int) -> str:
    """Of (n, 3) colours, where the pixel type has `length` values. A ramp from black only tints them, and has none."""
    colours = colours / max(colours.max(), 1)
    ramp = np.arange(len(colours))[:, None] / (length - 1) * colours[-1]
    if np.abs(colours - ramp).max() < 0.01:
        return ""
    return f"the palette {hashlib.sha256((colours * 255).round().tobytes()).hexdigest()[:6]}"


def check_decodable(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse a block of a file that cannot be read in windows and is too large to hold."""
    require(
        math.prod(shape) * dtype.itemsize <= limits.DECODED_BYTES,
        f"{' x '.join(map(str, shape))} values are compressed as one block, above the limit of "
        f"{limits.DECODED_BYTES >> 20} MiB. Save it as a tiled TIFF.",
    )
