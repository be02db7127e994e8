"""What GDAL knows about a raster, through rasterio."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from icvit.packing.placement import UNSTATED, Placement

UNITS = {"metre": "m", "meter": "m", "foot": "ft"}


@contextmanager
def open_dataset(path: Path, driver: str) -> Iterator[Any]:
    import rasterio

    with (
        warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
        rasterio.Env(GDAL_CACHEMAX=2**26),
        rasterio.open(path, driver=driver) as dataset,
    ):
        yield dataset


def placement_of(dataset: Any) -> Placement:
    if dataset.transform.is_identity:
        return UNSTATED
    crs = dataset.crs
    unit = crs.units_factor[0] if crs else None
    return Placement.on_the_ground(dataset.transform[:6], crs.to_string() if crs else None, UNITS.get(unit or "", unit))
