"""A map as a tiled, compressed TIFF: a GeoTIFF where its image lies on the ground, and else an OME-TIFF."""

import io
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from icvit.errors import require
from icvit.files import atomic
from icvit.packing.placement import MICROMETRE, UNSTATED, Placement
from icvit.packing.readers import geotiff

TILE = 256
BIGTIFF_BYTES = 2**31  # before compression, which need not gain anything
SOFTWARE = "icvit map "  # then what it was made from
GEO_TAGS = (geotiff.PIXEL_SCALE, geotiff.TIEPOINTS, geotiff.MATRIX, geotiff.KEYS, geotiff.KEY_NUMBERS, geotiff.KEY_TEXT)

Tag = tuple[Any, ...]  # as tifffile takes them


def copied_geo_tags(files: Sequence[Path], placement: Placement) -> list[Tag]:
    """Those of the first GeoTIFF that lies there, which one with coarser bands or a correcting sidecar does not.

    A copy needs no GDAL, and also keeps ground control points.
    """
    for file in filter(Path.is_file, files):
        try:
            with tifffile.TiffFile(file) as tiff:
                page = tiff.pages.first
                if (tags := _geo_tags(page)) and (geotiff.placement(page) or UNSTATED) == placement:
                    return tags
        except tifffile.TiffFileError:  # another format
            continue
    return []


def geo_tags_for(placement: Placement) -> list[Tag]:
    """For an image that is no GeoTIFF itself, GDAL says how one would state its place."""
    if placement.transform is None:
        return []
    require(find_spec("rasterio"), "Maps of these images need rasterio to keep their CRS: pip install rasterio")
    import rasterio

    with rasterio.MemoryFile() as file:
        place = {"crs": placement.crs, "transform": rasterio.Affine(*placement.transform)}
        file.open(driver="GTiff", width=1, height=1, count=1, dtype="uint8", **place).close()
        with tifffile.TiffFile(io.BytesIO(file.read())) as tiff:
            return _geo_tags(tiff.pages.first)


def _geo_tags(page: tifffile.TiffPage) -> list[Tag]:
    tags = (tag for tag in page.tags.values() if tag.code in GEO_TAGS)
    return [(t.code, t.dtype, t.count, t.value.encode() if isinstance(t.value, str) else t.value, True) for t in tags]


def mark_in(path: Path) -> str | None:
    """What `write_map` was given, or None if icvit did not write this file."""
    try:
        with tifffile.TiffFile(path) as tiff:
            software = tiff.pages.first.software
    except (tifffile.TiffFileError, OSError, IndexError):
        return None
    return software.removeprefix(SOFTWARE) if software.startswith(SOFTWARE) else None


def write_map(
    path: Path,
    strips: Iterable[np.ndarray],
    shape: tuple[int, int],
    dtype: np.dtype,
    nodata: int | None,
    placement: Placement,
    geo_tags: Sequence[Tag],
    mark: str,
) -> None:
    """From `strips` (rows, width), from the top down. The file appears once it is whole."""
    tags = [*geo_tags, *([] if nodata is None else [(geotiff.GDAL_NODATA, "s", 0, str(nodata), True)])]
    ome: dict[str, Any] = {"axes": "YX"}
    if placement.pixel_size and placement.unit == MICROMETRE:
        ome |= dict(zip(("PhysicalSizeY", "PhysicalSizeX"), placement.pixel_size, strict=True))
    big = shape[0] * shape[1] * dtype.itemsize > BIGTIFF_BYTES
    with atomic(path) as partial, tifffile.TiffWriter(partial, bigtiff=big, ome=not geo_tags) as tiff:
        tiff.write(
            _tiles(strips),
            shape=shape,
            dtype=dtype,
            photometric="minisblack",
            tile=(TILE, TILE),
            compression="zlib",
            metadata=None if geo_tags else ome,
            software=SOFTWARE + mark,
            extratags=tags,
            maxworkers=1,  # more would first gather hundreds of megabytes
        )


def _tiles(strips: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    def cut(rows: np.ndarray) -> Iterator[np.ndarray]:
        return (rows[:, left : left + TILE] for left in range(0, rows.shape[1], TILE))

    held: list[np.ndarray] = []
    for strip in strips:
        held.append(strip)
        while sum(map(len, held)) >= TILE:
            rows = np.concatenate(held)
            yield from cut(rows[:TILE])
            held = [rows[TILE:]]
    if sum(map(len, held)):
        yield from cut(np.concatenate(held))
