import numpy as np
import pytest
import rasterio
import tifffile
import zarr
from rasterio.windows import Window

from icvit.packing.options import Options
from icvit.packing.origins import File
from icvit.packing.placement import Placement
from icvit.packing.reader import open_images

PIXELS = np.arange(2 * 40 * 48, dtype="uint16").reshape(2, 40, 48)
SINUSOIDAL = "+proj=sinu +R=6371007.181 +units=m"


def placement(path):
    with open_images([File(str(path))], Options()) as (image,):
        return image.header.placement


@pytest.mark.parametrize(
    ("name", "crs", "transform", "unit", "tags"),
    [
        ("utm.tif", "EPSG:32633", (10, 0, 5e5, 0, -20, 4e6), "m", {}),
        ("points.tif", "EPSG:32633", (30, 0, 5e5, 0, -30, 4e6), "m", {"AREA_OR_POINT": "Point"}),
        ("turned.tif", "EPSG:32633", (6, 4, 5e5, 8, -3, 4e6), "m", {}),
        ("degrees.tif", "EPSG:4326", (0.25, 0, 10, 0, -0.5, 50), "degree", {}),
        ("modis.tif", SINUSOIDAL, (463.5, 0, 1e6, 0, -463.5, 5e6), "m", {}),
        ("band.jp2", "EPSG:32633", (10, 0, 5e5, 0, -10, 4e6), "m", {}),
    ],
)
def test_a_raster_and_its_windows_lie_where_gdal_puts_them(tmp_path, name, crs, transform, unit, tags):
    where = {"crs": crs, "transform": rasterio.Affine(*transform)}
    with rasterio.open(tmp_path / name, "w", width=48, height=40, count=2, dtype="uint16", **where) as file:
        file.update_tags(**tags)
        file.write(PIXELS)
    found = placement(tmp_path / name)
    with rasterio.open(tmp_path / name) as file:
        assert (found.pixel_size, found.unit) == (file.res[::-1], unit)
        assert rasterio.CRS.from_user_input(found.crs) == file.crs
        assert found.at(3, 7).transform == pytest.approx(file.window_transform(Window(7, 3, 5, 5))[:6])


def test_a_microscopes_pixel_size_is_in_micrometres(tmp_path):
    sizes = {"PhysicalSizeY": 500, "PhysicalSizeX": 250, "PhysicalSizeYUnit": "nm", "PhysicalSizeXUnit": "nm"}
    tifffile.imwrite(tmp_path / "a.ome.tif", PIXELS, metadata={"axes": "CYX"} | sizes)
    tifffile.imwrite(tmp_path / "b.tif", PIXELS, imagej=True, resolution=(4, 2), metadata={"unit": "micron"})
    group = zarr.open_group(tmp_path / "c.zarr", mode="w", zarr_format=2)
    group.create_array("0", data=PIXELS)
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 0.0005, 0.00025]}]}
    axes = [{"name": "c"}, *({"name": name, "unit": "millimeter"} for name in "yx")]
    group.attrs["multiscales"] = [{"axes": axes, "datasets": [level]}]
    assert {placement(path) for path in tmp_path.iterdir()} == {Placement((0.5, 0.25), "µm")}


def test_a_printing_resolution_is_no_pixel_size(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS[0], resolution=(72, 72), resolutionunit="inch")
    assert placement(tmp_path / "a.tif") == Placement()
