"""64-bit digests of pixels, which know an image under any name, in any set.

A digest is odd unless its pixels are flat. Blank images are equal by chance, and say nothing about one another.
"""

from typing import Any

import imagecodecs
import numpy as np


def plane_digest(plane: np.ndarray) -> int:
    """Two checksums of different kinds. A cryptographic hash would take a fifth of the time of packing."""
    values = np.ascontiguousarray(plane, plane.dtype.newbyteorder("<")).view(f"u{plane.itemsize}").ravel()
    varies = values[0] != values[len(values) // 2] or values.min() != values.max()
    data: Any = values.view(np.uint8)  # any buffer will do
    return imagecodecs.deflate_adler32(data) << 32 | imagecodecs.deflate_crc32(data, len(plane)) & ~1 | int(varies)


def image_digests(planes: np.ndarray) -> np.ndarray:
    """(n, C) -> (n,), whatever the order of the channels."""
    mixed = planes * np.uint64(0x9E3779B97F4A7C15)  # or the sums within Adler's checksum would cancel
    mixed ^= mixed >> np.uint64(31)
    return mixed.sum(axis=1) & ~np.uint64(1) | varies(planes).any(axis=1)


def varies(digests: np.ndarray) -> np.ndarray:
    return (digests & np.uint64(1)).astype(bool)
