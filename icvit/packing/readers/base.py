"""What every file format is opened as."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from icvit.errors import require
from icvit.packing import limits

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


def check_decodable(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse a block of a file that cannot be read in windows and is too large to hold."""
    require(
        math.prod(shape) * dtype.itemsize <= limits.DECODED_BYTES,
        f"{' x '.join(map(str, shape))} values are compressed as one block, above the limit of "
        f"{limits.DECODED_BYTES >> 20} MiB. Save it as a tiled TIFF.",
    )
