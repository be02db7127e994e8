"""The tags that make a TIFF a map."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from tifffile import TiffPage

from icvit.packing.placement import Placement
from icvit.packing.readers import gdal

GDAL_METADATA, GDAL_NODATA = 42112, 42113
PIXEL_SCALE, TIEPOINTS, MATRIX, KEYS, KEY_NUMBERS, KEY_TEXT = 33550, 33922, 34264, 34735, 34736, 34737
MODEL, RASTER_TYPE, GEOGRAPHIC, PROJECTED, LINEAR_UNIT = 1024, 1025, 2048, 3072, 3076  # keys
GEOGRAPHIC_MODEL, PIXEL_IS_POINT, USER_DEFINED = 2, 2, 32767
LINEAR_UNITS = {9001: "m", 9002: "ft", 9003: "US survey foot"}

_looked_up: dict[tuple[object, ...], Placement] = {}  # by the keys, which the files of a product share


def nodata(page: TiffPage) -> float | None:
    text = page.tags.valueof(GDAL_NODATA)  # tifffile's own `nodata` is 0 where there is none
    text = text or next((item.text for item in _items(page) if item.get("name") == "_FillValue"), None)
    return float(text.replace(",", ".")) if text else None


def band_names(page: TiffPage) -> tuple[str, ...]:
    names = _by_band(page, "description")
    return tuple(names[band] for band in sorted(names))


def scales(page: TiffPage) -> tuple[tuple[float, float], ...]:
    scale, offset = _by_band(page, "scale"), _by_band(page, "offset")
    bands = range(page.samplesperpixel if scale or offset else 0)
    return tuple((float(scale.get(band, 1)), float(offset.get(band, 0))) for band in bands)


def loose_scaling(page: TiffPage) -> str:
    """What a converter copied from HDF or netCDF. Products differ in how these apply, so they only have to agree."""
    stated = {item.get("name"): item.text for item in _items(page)}
    with suppress(ValueError):
        scale, offset = float(stated.get("scale_factor") or 1), float(stated.get("add_offset") or 0)
        if (scale, offset) != (1, 0):
            return f"scale_factor {scale:g} with add_offset {offset:g}"
    return ""


def _by_band(page: TiffPage, role: str) -> dict[int, str]:
    items = (item for item in _items(page) if item.get("role") == role and "sample" in item.attrib)
    return {int(item.attrib["sample"]): item.text or "" for item in items}


def _items(page: TiffPage) -> list[ElementTree.Element]:
    text = page.tags.valueof(GDAL_METADATA)
    return ElementTree.fromstring(text).findall("Item") if text else []


def placement(page: TiffPage) -> Placement | None:
    if (transform := _transform(page)) is None:
        return None
    table = page.tags.valueof(KEYS, ())
    keys = {table[at]: table[at + 3] for at in range(4, len(table) - 3, 4) if table[at + 1] == 0}
    if keys.get(RASTER_TYPE) == PIXEL_IS_POINT:  # it places a pixel's centre, and a transform its corner
        a, b, c, d, e, f = transform
        transform = (a, b, c - (a + b) / 2, d, e, f - (d + e) / 2)
    geographic = keys.get(MODEL) == GEOGRAPHIC_MODEL
    code = keys.get(GEOGRAPHIC if geographic else PROJECTED, USER_DEFINED)
    crs = f"EPSG:{code}" if 0 < code < USER_DEFINED else None
    unit = "degree" if geographic else LINEAR_UNITS.get(keys.get(LINEAR_UNIT, 0))
    if keys and not (crs and unit) and find_spec("rasterio"):  # PROJ's database has the rest
        known = _look_up(page)
        crs, unit = crs or known.crs, unit or known.unit
    return Placement.on_the_ground(transform, crs, unit)


def _transform(page: TiffPage) -> tuple[float, ...] | None:
    if matrix := page.tags.valueof(MATRIX):
        return tuple(matrix[index] for index in (0, 1, 3, 4, 5, 7))
    scale, tiepoint = page.tags.valueof(PIXEL_SCALE), page.tags.valueof(TIEPOINTS)
    if not (scale and tiepoint):  # tiepoints alone are ground control points, which give no grid
        return None
    column, row, _, x, y = tiepoint[:5]
    return scale[0], 0, x - column * scale[0], 0, -scale[1], y + row * scale[1]


def _look_up(page: TiffPage) -> Placement:
    keys = tuple(page.tags.valueof(code) for code in (KEYS, KEY_NUMBERS, KEY_TEXT))
    if keys not in _looked_up:
        with gdal.open_dataset(Path(page.parent.filehandle.path), "GTiff") as dataset:
            _looked_up[keys] = gdal.placement_of(dataset)
    return _looked_up[keys]
