"""Windows of a TIFF's pages. Only the strips or tiles that one touches are decoded."""

import itertools
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import TiffFile, TiffPage, TiffPageSeries

from icvit.errors import require
from icvit.packing.readers.arrays import read_uncompressed
from icvit.packing.readers.base import CUT_SHORT, Selection, check_decodable

LOST_PIXELS = re.compile(
    r"(?<!BIF )series|missing|corrupt|page offset|offset to first|failed to read|segments", re.IGNORECASE
)


@contextmanager
def refusing_damage() -> Iterator[None]:
    """tifffile only logs missing pages, and goes on with fewer or with zeros."""
    complaints = []

    def collect(record: logging.LogRecord) -> bool:
        complaints.append(record.getMessage())
        return False

    logging.getLogger("tifffile").addFilter(collect)
    try:
        yield
    finally:
        logging.getLogger("tifffile").removeFilter(collect)
    for complaint in complaints:
        cause = complaint.rpartition("> ")[2]
        harmless = "TiffTag" in complaint or "micromanager_metadata" in complaint or not LOST_PIXELS.search(cause)
        require(harmless, f"the file is damaged or incomplete ({cause}). Copy it again.")


@refusing_damage()
def read_series(series: TiffPageSeries, nodata: float | None, selection: Selection) -> np.ndarray:
    """A window of a compressed or scattered series."""
    page_shape = series.keyframe.shaped  # (separate samples, depth, height, width, interleaved samples)
    axes = [(size, part) for size, part in zip(series.shape, selection, strict=True) if size > 1]
    within = [axes.pop() if size > 1 else (1, slice(0, 1)) for size in reversed(page_shape)][::-1]
    require(tuple(size for size, _ in within) == page_shape, "its pages do not fit its stated shape. Save it again.")
    numbers = np.arange(len(series)).reshape([size for size, _ in axes])[tuple(part for _, part in axes)]
    window = tuple(part for _, part in within)
    pixels = np.empty((numbers.size, *(part.stop - part.start for part in window)), series.dtype)
    for target, number in zip(pixels, numbers.flat, strict=True):
        _read_page(series[int(number)], window, nodata, target)
    return pixels.reshape([part.stop - part.start for part in selection])


@refusing_damage()
def read_plane(path: Path, offset: int | None, shape: tuple[int, ...], rows: slice, columns: slice) -> np.ndarray:
    """(h, w, samples) of the page at `offset`, or of the first. `shape` is what the whole page is said to have."""
    with TiffFile(path) as file:
        page = file.pages.first
        if offset not in (None, page.offset):
            file.filehandle.seek(offset)
            page = TiffPage(file, 1)
        separate, depth, height, width, interleaved = page.shaped
        fits = (height, width, separate * depth * interleaved) == shape
        require(fits and page.dtype, f"a page of {path.name} does not have its stated size. Save it again.")
        window = (slice(0, separate), slice(0, depth), rows, columns, slice(0, interleaved))
        if page.is_final:
            stored = np.dtype(page.dtype).newbyteorder(file.byteorder)
            pixels = read_uncompressed(path, page.dataoffsets[0], page.shaped, stored, window)
        else:
            check_decodable(page.chunks, np.dtype(page.dtype))
            pixels = np.empty([part.stop - part.start for part in window], page.dtype)
            _read_page(page, window, None, pixels)
    return pixels.transpose(2, 3, 0, 1, 4).reshape(*pixels.shape[2:4], -1)


def _read_page(page: Any, window: Selection, nodata: float | None, target: np.ndarray) -> None:
    require(page is not None, "some of its planes are missing. Copy it again, with any files that belong to it.")
    key = page.keyframe
    block = (
        (1, key.tiledepth, key.tilelength, key.tilewidth) if key.is_tiled else (1, 1, key.rowsperstrip, key.imagewidth)
    )
    grid = [-(-size // step) for size, step in zip(key.shaped, block, strict=False)]
    touched = [range(part.start // step, -(-part.stop // step)) for part, step in zip(window, block, strict=False)]
    for cell in itertools.product(*touched):
        corner = [index * step for index, step in zip(cell, block, strict=True)]
        inside = [
            slice(max(part.start, at), min(part.stop, at + step))
            for part, at, step in zip(window, corner, block, strict=False)
        ]
        place = tuple(_shifted(part, whole.start) for part, whole in zip(inside, window, strict=False))
        segment = _decode_segment(page, int(np.ravel_multi_index(cell, grid)))
        if segment is None:  # sparse files leave out blocks that hold no data
            target[place] = nodata or 0
        else:
            target[place] = segment[None][*map(_shifted, inside, corner), window[-1]]


def _shifted(part: slice, origin: int) -> slice:
    return slice(part.start - origin, part.stop - origin)


def _decode_segment(page: Any, number: int) -> np.ndarray | None:
    """(depth, height, width, samples) of one strip or tile."""
    offset, size, handle = page.dataoffsets[number], page.databytecounts[number], page.parent.filehandle
    if size == 0:
        require(offset == 0, "one of its strips or tiles is empty. Copy it again.")
        return None
    require(offset + size <= handle.size, CUT_SHORT)
    with nullcontext(handle) if not handle.closed else Path(handle.path).open("rb") as file:  # of a multi-file image
        file.seek(offset)
        data = file.read(size)
    return page.keyframe.decode(data, number, jpegtables=page.jpegtables, jpegheader=page.keyframe.jpegheader)[0]
