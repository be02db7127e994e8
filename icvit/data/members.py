"""Arrays as the `.npy.zst` members of a shard."""

import io
import math
import threading
from functools import lru_cache

import imagecodecs
import numpy as np
import zstandard

NOISY_BYTES = 2**16  # smaller planes gain nothing by `compress_noisy`


def encode_array(array: np.ndarray, as_released: bool = False) -> bytes:
    """The bytes of an `.npy.zst` member. `as_released` gives those of the first release."""
    stored = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    npy = _npy_header(stored.shape, stored.dtype.str) + stored.data
    if as_released or stored.itemsize != 2 or stored.nbytes < NOISY_BYTES:
        return bytes(imagecodecs.zstd_encode(npy, level=1))
    return compress_noisy(npy)


def compress_noisy(content: bytes | memoryview) -> bytes:
    """A sensor's 16-bit noise repeats only by chance. A small hash table spares finding and undoing those repeats."""
    return _compressor(threading.get_ident()).compress(content)


@lru_cache(maxsize=64)
def _compressor(thread: int) -> zstandard.ZstdCompressor:
    """Each thread keeps its own, with its buffers."""
    settings = zstandard.ZstdCompressionParameters.from_level(1, hash_log=10, min_match=7)
    return zstandard.ZstdCompressor(compression_params=settings)


@lru_cache(maxsize=64)
def _npy_header(shape: tuple[int, ...], dtype: str) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()


def decode_array(member: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """The index gives shape and dtype, which spares parsing the npy header: the pixels are the tail."""
    npy = imagecodecs.zstd_decode(member)
    return np.frombuffer(npy, dtype, offset=len(npy) - math.prod(shape) * dtype.itemsize).reshape(shape)


def checksum(member: bytes) -> int:
    return imagecodecs.deflate_crc32(member)
