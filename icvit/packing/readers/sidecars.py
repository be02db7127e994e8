"""Files that GDAL keeps beside a raster: its mask, its further metadata and its place on the ground."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from icvit.packing.placement import Placement
from icvit.packing.readers.base import Raster
from icvit.packing.readers.tiff import Tiff, masked

MASK, METADATA = ".msk", ".aux.xml"
NAMES = re.compile(r"\.(msk|ovr|aux|aux\.xml|rrd|wld|[tpj][fg]w|lifext)$", re.IGNORECASE)
ABOUT_PIXELS = re.compile(rb"<(NoDataValue|Scale|Offset|Description)>")


def stamped(path: str) -> list[str]:
    """`path` and those that change what is packed of it. Viewing a raster in QGIS saves mere statistics beside it."""
    mask, metadata = path + MASK, path + METADATA
    telling = _exists(metadata) and ABOUT_PIXELS.search(Path(metadata).read_bytes())
    return [path] + [mask] * _exists(mask) + [metadata] * bool(telling)


@contextmanager
def with_sidecars(path: str, opened: AbstractContextManager[list[Raster]]) -> Iterator[list[Raster]]:
    with ExitStack() as stack:
        rasters = stack.enter_context(opened)
        if len(rasters) == 1:
            raster = _with_world_file(rasters[0], path)
            if _exists(path + METADATA):
                raster = _with_metadata(raster, ElementTree.parse(path + METADATA).getroot())
            if _exists(path + MASK):
                raster = masked(raster, stack.enter_context(Tiff().open(Path(path + MASK)))[0])
            rasters = [raster]
        yield rasters


def _exists(path: str) -> bool:
    return os.access(path, os.F_OK)  # several times as quick as a Path, for each of millions of files


def _with_world_file(raster: Raster, path: str) -> Raster:
    stem, _, suffix = path.rpartition(".")
    if raster.placement.transform or not _exists(world := f"{stem}.{suffix[:1]}{suffix[-1:]}w"):
        return raster
    a, d, b, e, x, y = map(float, Path(world).read_text(encoding="utf-8").split())  # x and y are a pixel's centre
    return replace(
        raster, placement=Placement.on_the_ground((a, b, x - (a + b) / 2, d, e, y - (d + e) / 2), None, None)
    )


def _with_metadata(raster: Raster, root: ElementTree.Element) -> Raster:
    """What it states comes before the raster's own tags, as in GDAL."""
    count = dict(zip(raster.axes, raster.shape, strict=True)).get("S", 1)
    stated = {int(band.get("band", 0)): band for band in root.findall("PAMRasterBand")}
    bands = [stated.get(number + 1, ElementTree.Element("")) for number in range(count)]
    if any(names := tuple(band.findtext("Description", "") for band in bands)):
        raster = replace(raster, channels=names)
    if nodata := bands[0].findtext("NoDataValue"):
        raster = replace(raster, nodata=float(nodata))
    if any(band.findtext("Scale") or band.findtext("Offset") for band in bands):
        scales = tuple((float(band.findtext("Scale", 1)), float(band.findtext("Offset", 0))) for band in bands)
        raster = replace(raster, coding=replace(raster.coding, scales=scales))
    return replace(raster, placement=_placement(root, raster.placement))


def _placement(root: ElementTree.Element, own: Placement) -> Placement:
    crs, unit, transform = own.crs, own.unit, own.transform
    if text := root.findtext("GeoTransform"):
        c, a, b, f, d, e = map(float, text.split(","))
        transform = (a, b, c, d, e, f)
    if wkt := root.findtext("SRS", "").strip():
        code = re.search(r'\["EPSG","?(\d+)"?\]\]$', wkt)
        crs = f"EPSG:{code[1]}" if code else wkt
        unit = "degree" if wkt.startswith("GEOG") else "m" if re.search(r'(?i)UNIT\["met(re|er)"', wkt) else None
    return Placement.on_the_ground(transform, crs, unit) if transform else own
