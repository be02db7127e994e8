"""TIFF in all its dialects: OME, ImageJ, GeoTIFF, BigTIFF."""

import itertools
import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffFile, TiffPageSeries

from icvit.errors import require
from icvit.packing.placement import UNSTATED, Placement
from icvit.packing.readers import geotiff
from icvit.packing.readers.arrays import read_uncompressed
from icvit.packing.readers.base import Raster, Reader, Selection, check_decodable

GDAL_METADATA, GDAL_NODATA = 42112, 42113
PREVIEWS = ("thumbnail", "label", "macro", "overview")  # what slide scanners add to a file
LOST_PIXELS = re.compile(r"series|missing|corrupt|page offset|offset to first|failed to read|segments", re.IGNORECASE)


class Tiff(Reader):
    name = "TIFF"
    suffixes, signatures = (".tif", ".tiff", ".btf", ".tf8"), (b"II", b"MM")

    @contextmanager
    def open(self, path: Path) -> Iterator[list[Raster]]:
        with ExitStack() as stack:
            with _refusing_damage():
                rasters = _rasters(stack.enter_context(TiffFile(path)))
            yield rasters


def _rasters(file: TiffFile) -> list[Raster]:
    require(file.series, "it holds no image. Copy it again.")
    images = [series for series in file.series if not _is_preview(series)] or file.series
    rasters = [
        replace(_raster(file, series), part=f"s{number}" if len(images) > 1 else "")
        for number, series in enumerate(images)
        if _begins_in(file, series)
    ]
    # Arrays appended one by one may be channels, slices or separate images: the user has to say which.
    alike = len({(raster.shape, raster.dtype) for raster in rasters}) == 1
    return [_stacked(rasters)] if len(rasters) > 1 and alike and _are_loose_planes(images) else rasters


@contextmanager
def _refusing_damage() -> Iterator[None]:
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
        harmless = "TiffTag" in complaint or not LOST_PIXELS.search(cause)
        require(harmless, f"the file is damaged or incomplete ({cause}). Copy it again.")


def _is_preview(series: TiffPageSeries) -> bool:
    scanner_extra = series.kind not in ("ome", "shaped") and series.name.lower() in PREVIEWS
    return scanner_extra or series.keyframe.is_reduced or series.keyframe.is_mask


def _are_loose_planes(images: list[TiffPageSeries]) -> bool:
    return all(series.kind in ("shaped", "generic") and series.axes == "YX" for series in images)


def _begins_in(file: TiffFile, series: TiffPageSeries) -> bool:
    """Each file of a multi-file OME-TIFF describes the whole image, which must be packed only once."""
    first = series[0] if series.is_multifile else None
    return first is None or first.parent.filehandle.path == file.filehandle.path


def _raster(file: TiffFile, series: TiffPageSeries) -> Raster:
    page, nodata = series.keyframe, _nodata(series)
    if series.dataoffset is not None and not series.is_multifile:
        require(series.dataoffset + series.nbytes <= file.filehandle.size, "the file is cut short. Copy it again.")
        stored = series.dtype.newbyteorder(file.byteorder)
        read = partial(read_uncompressed, Path(file.filehandle.path), series.dataoffset, series.shape, stored)
    else:
        check_decodable(page.chunks, series.dtype)
        read = partial(_read_pages, series, nodata)
    names, placement = _channel_names(file, series), _placement(file, series)
    return Raster(series.axes, series.shape, series.dtype, read, names, nodata, placement=placement)


def _placement(file: TiffFile, series: TiffPageSeries) -> Placement:
    if series.kind == "ome":
        images = ElementTree.fromstring(file.ome_metadata or "").findall("{*}Image/{*}Pixels")
        if len(images) == len(file.series):
            size = images[file.series.index(series)].get
            return Placement.of_lengths(size("PhysicalSizeY"), size("PhysicalSizeX"), size("PhysicalSizeXUnit", "µm"))
    if series.kind == "imagej" and all(resolution := series.keyframe.resolution):
        return Placement.of_lengths(1 / resolution[1], 1 / resolution[0], (file.imagej_metadata or {}).get("unit"))
    return geotiff.placement(series.keyframe) or UNSTATED


def _stacked(planes: list[Raster]) -> Raster:
    def read(selection: Selection) -> np.ndarray:
        return np.stack([plane.read(selection[1:]) for plane in planes[selection[0]]])

    return Raster("QYX", (len(planes), *planes[0].shape), planes[0].dtype, read, nodata=planes[0].nodata)


def _nodata(series: TiffPageSeries) -> float | None:
    text = series.keyframe.tags.valueof(GDAL_NODATA)  # tifffile's own `nodata` is 0 where there is none
    return float(text.replace(",", ".")) if text else None


def _channel_names(file: TiffFile, series: TiffPageSeries) -> tuple[str, ...]:
    if series.kind == "ome":
        images = ElementTree.fromstring(file.ome_metadata or "").findall("{*}Image/{*}Pixels")
        if len(images) == len(file.series):
            channels = images[file.series.index(series)].findall("{*}Channel")
            return tuple(channel.get("Name") or channel.get("Fluor") or "" for channel in channels)
    if series.kind == "imagej" and "C" in series.axes:
        labels = (file.imagej_metadata or {}).get("Labels", [])[: series.sizes["channel"]]
        # ImageJ also labels planes with their position or the file they came from, which names no channel.
        return () if any(re.search(r"[czt]:\d|\.\w{3,4}$|\n", label) for label in labels) else tuple(labels)
    if description := series.keyframe.tags.valueof(GDAL_METADATA):
        items = ElementTree.fromstring(description).findall("Item[@role='description'][@sample]")
        return tuple(item.text or "" for item in sorted(items, key=lambda item: int(item.attrib["sample"])))
    return ()


@_refusing_damage()
def _read_pages(series: TiffPageSeries, nodata: float | None, selection: Selection) -> np.ndarray:
    """A window of a compressed or scattered series. Only the strips or tiles that it touches are decoded."""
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
    require(offset + size <= handle.size, "the file is cut short. Copy it again.")
    with nullcontext(handle) if not handle.closed else Path(handle.path).open("rb") as file:  # of a multi-file image
        file.seek(offset)
        data = file.read(size)
    return page.keyframe.decode(data, number, jpegtables=page.jpegtables, jpegheader=page.keyframe.jpegheader)[0]
