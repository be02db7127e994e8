"""64-bit digests of pixels, which identify an image under any name, in any set.

A digest is odd unless its pixels are flat. Blank images are equal by chance, and say nothing about one another.
"""

from typing import Any

import imagecodecs
import numpy as np

NARROW_TYPES = ((np.dtype("uint8"), 2**8), (np.dtype("uint16"), 2**16), (np.dtype("float32"), None))


def plane_digest(plane: np.ndarray) -> int:
    """Two checksums of different kinds. A cryptographic hash would take a fifth of the time of packing."""
    plane = _narrowed(plane)
    values = np.ascontiguousarray(plane, plane.dtype.newbyteorder("<")).view(f"u{plane.itemsize}").ravel()
    varies = values[0] != values[len(values) // 2] or values.min() != values.max()
    data: Any = values.view(np.uint8)  # any buffer will do
    return imagecodecs.deflate_adler32(data) << 32 | imagecodecs.deflate_crc32(data, len(plane)) & ~1 | int(varies)


def _narrowed(plane: np.ndarray) -> np.ndarray:
    """In the smallest type that holds its values, so that a copy in a wider one has the same digest."""
    middle = plane[len(plane) // 2, plane.shape[1] // 2].item()  # which rules most types out at once
    for dtype, limit in NARROW_TYPES:
        if dtype.itemsize < plane.itemsize and (limit is None or (0 <= middle < limit and middle % 1 == 0)):
            if limit and plane.max() >= limit:  # far quicker than to convert it and compare
                continue
            with np.errstate(invalid="ignore", over="ignore"):
                narrow = plane.astype(dtype)
            if (narrow == plane).all():
                return narrow
    return plane


def image_digests(planes: np.ndarray) -> np.ndarray:
    """(n, C) -> (n,), whatever the order of the channels."""
    mixed = planes * np.uint64(0x9E3779B97F4A7C15)  # or the sums within Adler's checksum would cancel
    mixed ^= mixed >> np.uint64(31)
    return mixed.sum(axis=1) & ~np.uint64(1) | varies(planes).any(axis=1)


def varies(digests: np.ndarray) -> np.ndarray:
    return (digests & np.uint64(1)).astype(bool)
