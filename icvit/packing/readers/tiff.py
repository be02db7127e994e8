"""TIFF in all its dialects: OME, ImageJ, Micro-Manager, GeoTIFF, and those of slide scanners."""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from tifffile import TiffFile, TiffPageSeries

from icvit.errors import require
from icvit.packing import left_out
from icvit.packing.readers import geotiff, micromanager, ome, ome_sets, slides, tiff_tags
from icvit.packing.readers.arrays import read_uncompressed
from icvit.packing.readers.base import CUT_SHORT, Raster, Reader, Selection, check_decodable, part_name
from icvit.packing.readers.tiff_pages import read_series, refusing_damage


class Tiff(Reader):
    name = "TIFF"
    suffixes = (".tif", ".tiff", ".btf", ".tf8", ".stk", ".lsm", ".svs", ".ndpi", ".scn", ".qptiff")
    signatures = ome_sets.TIFF_SIGNATURES

    @contextmanager
    def open(self, path: Path) -> Iterator[list[Raster]]:
        with ExitStack() as stack:
            with refusing_damage():
                rasters = _rasters(path, stack.enter_context(TiffFile(path)))
            yield rasters


def _rasters(path: Path, file: TiffFile) -> list[Raster]:
    require(file.pages, "it holds no image. Copy it again.")
    if file.is_mmstack:
        return micromanager.open_stack(path)
    if not file.is_ome:
        return _series(file, [])
    described = ome.parse(file.ome_metadata or "")
    images = [image for image in described.images if image.runs]
    first = file.pages.first
    paged = not file.is_imagej and first.size == math.prod(images[0].sizes[axis] for axis in "YXS") if images else False
    stopped_early = paged and sum(image.plane_count for image in images) > len(file.pages)
    if described.is_set or stopped_early:
        return ome_sets.open_member(path, ome_sets.metadata_of(path) or path)
    return _series(file, images)


def _series(file: TiffFile, described: list[ome.OmeImage]) -> list[Raster]:
    require(file.series, "it holds no image. Copy it again.")
    pictures = [series for series in file.series if not series.keyframe.is_mask] or file.series
    kept = slides.specimens(file, pictures)
    images = [series for series in kept if not series.keyframe.is_reduced] or kept
    left_out.note({slides.PHOTOGRAPHS: len(pictures) - len(images)})
    rasters = []
    for number, series in enumerate(images):
        if series.is_multifile and (first := series[0]) and first.parent.filehandle.path != file.filehandle.path:
            left_out.note({"files of an image that begins in another file": 1})
            continue
        raster = replace(_raster(file, series), part=part_name(number, len(images)))
        if series.kind == "ome" and len(described) == len(file.series):
            image = described[file.series.index(series)]
            raster = replace(raster, channels=image.channels, placement=image.placement)
        for mask in file.series:
            if mask.keyframe.is_mask and mask is not series and mask.shape == series.keyframe.shaped[2:4]:
                raster = masked(raster, _raster(file, mask))
        rasters.append(raster)
    # Arrays appended one by one may be channels, slices or separate images: unless they say, the user has to.
    alike = len({(raster.shape, raster.dtype) for raster in rasters}) == 1
    if len(rasters) > 1 and alike and _are_loose_planes(images):
        return [_stacked(rasters, "C" if tiff_tags.marker(images[0].keyframe) else "Q")]
    return rasters


def masked(raster: Raster, mask: Raster) -> Raster:
    """`mask` is 0 where pixels are missing. It has one plane, or one for each band."""
    sizes = dict(zip(raster.axes, raster.shape, strict=True))
    fits = all(sizes.get(axis) == size for axis, size in zip(mask.axes, mask.shape, strict=True))
    require(fits, "its mask has another size than it has. Save both again, or remove the mask.")
    order = np.argsort([raster.axes.index(axis) for axis in mask.axes])
    absent = [place for place, axis in enumerate(raster.axes) if axis not in mask.axes]

    def valid(selection: Selection) -> np.ndarray:
        window = mask.read(tuple(selection[raster.axes.index(axis)] for axis in mask.axes))
        return np.expand_dims(window.transpose(order) != 0, absent)

    return replace(raster, valid=valid)


def _are_loose_planes(images: list[TiffPageSeries]) -> bool:
    return all(series.kind in ("shaped", "generic") and series.axes == "YX" for series in images)


def _raster(file: TiffFile, series: TiffPageSeries) -> Raster:
    page, nodata = series.keyframe, geotiff.nodata(series.keyframe)
    if series.dataoffset is not None and not series.is_multifile:
        require(series.dataoffset + series.nbytes <= file.filehandle.size, CUT_SHORT)
        stored = series.dtype.newbyteorder(file.byteorder)
        read = partial(read_uncompressed, Path(file.filehandle.path), series.dataoffset, series.shape, stored)
    else:
        check_decodable(page.chunks, series.dtype)
        read = partial(read_series, series, nodata)
    axes = series.axes.replace("I", "C") if tiff_tags.marker(page) else series.axes
    if series.kind in ("lsm", "ndtiff"):  # stage positions and a mosaic's tiles
        axes = re.sub("[MPR]", "N", axes)
    names, placement = tiff_tags.channel_names(file, series), tiff_tags.placement(file, series)
    coding = tiff_tags.coding(file, page)
    return Raster(axes, series.shape, series.dtype, read, names, nodata, placement=placement, coding=coding)


def _stacked(planes: list[Raster], axis: str) -> Raster:
    def read(selection: Selection) -> np.ndarray:
        return np.stack([plane.read(selection[1:]) for plane in planes[selection[0]]])

    first, names = planes[0], tuple(name for plane in planes for name in plane.channels)
    require(all(plane.coding == first.coding for plane in planes), "its pages code their values in different ways.")
    return replace(first, axes=f"{axis}YX", shape=(len(planes), *first.shape), read=read, channels=names, part="")
