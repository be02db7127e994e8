"""Which pixels are valid, and what their numbers stand for."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from icvit.errors import UserError
from icvit.models.config import ViTConfig
from icvit.weights.description import Description, TrainedSource
from icvit.weights.matching import choose_scaling

GROUND = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}
VALID = np.add.outer(np.arange(12), np.arange(14)) > 7  # all but a corner


def write(path, pixels, mask=None, tags=None, internal=True, **options):
    count, height, width = pixels.shape
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=internal),
        rasterio.open(
            path, "w", count=count, height=height, width=width, dtype=pixels.dtype, **GROUND | options
        ) as file,
    ):
        file.write(pixels)
        if mask is not None:
            file.write_mask(mask)
        for name, value in (tags or {}).items():
            setattr(file, name, value)


def valid_pixels(source, slot=0):
    row = source.table().to_pylist()[slot]
    return source.read_valid(row["shard"], row["slot"], source.channel_indices(None))


def with_alpha(pixels):
    return np.concatenate([pixels, 255 * VALID[None].astype("uint8")])


MASKED = {
    "inside.tif": lambda path, pixels: write(path, pixels, VALID),
    "beside.tif": lambda path, pixels: write(path, pixels, VALID, internal=False),
    "alpha.tif": lambda path, pixels: write(path, with_alpha(pixels), photometric="RGB", alpha="YES"),
    "alpha.png": lambda path, pixels: Image.fromarray(with_alpha(pixels).transpose(1, 2, 0)).save(path),
    "aux.tif": lambda path, pixels: write(path, pixels * VALID, nodata=0, profile="BASELINE"),
    "clear.png": lambda path, pixels: Image.fromarray((pixels * VALID).transpose(1, 2, 0)).save(
        path, transparency=(0, 0, 0)
    ),
}


@pytest.mark.parametrize("name", MASKED)
def test_pixels_that_a_file_marks_are_missing(name, noise, pack, save):
    pixels, plain = noise(3, 12, 14, dtype="uint8"), noise(3, 12, 14, dtype="uint8")
    Path("set").mkdir()
    MASKED[name](f"set/{name}", pixels)
    save("set/z.tif", plain)
    source = pack("set")
    assert_array_equal(valid_pixels(source), np.where(VALID, pixels, np.nan))
    assert_array_equal(valid_pixels(source, 1), plain)
    assert_array_equal(valid_pixels(pack(f"set/{name}", tile=9), 1), np.where(VALID, pixels, np.nan)[:, :9, 5:])


def test_a_fourth_band_that_is_only_declared_alpha_stays_a_channel(noise, only_image):
    pixels = noise(4, 12, 14, dtype="uint8")
    pixels[3] *= VALID
    write("naip.tif", pixels)
    assert_array_equal(only_image("naip.tif"), pixels, strict=True)
    pixels[3] = 255
    write("opaque.tif", pixels)
    assert_array_equal(only_image("opaque.tif"), pixels[:3], strict=True)
    assert_array_equal(only_image("opaque.tif", channels="r,g,b,a"), pixels)


def test_a_sparse_fourth_plane_is_a_channel_and_a_saturated_one_names_the_option(noise, pack, images):
    pixels = noise(3, 12, 14, 4, dtype="uint8")
    pixels[2, ..., 3] = 255 * ~VALID
    Path("set").mkdir()
    for number, picture in enumerate(pixels):
        Image.fromarray(picture).save(f"set/{number}.png")
    assert_array_equal(list(images(pack("set")).values()), pixels.transpose(0, 3, 1, 2), strict=True)
    Image.fromarray(np.full((12, 14, 4), 255, "uint8")).save("set/3.png")
    with pytest.raises(UserError, match=r"3\.png.*--as-stored"):
        pack("set")
    assert pack("set", as_stored=True).count() == 4


def test_alpha_may_follow_any_number_of_bands(noise, pack):
    pixels = noise(5, 12, 14, dtype="uint8")
    layout = {"photometric": "minisblack", "planarconfig": "separate", "extrasamples": [0, 0, 0, 0, 2]}
    tifffile.imwrite("a.tif", with_alpha(pixels), **layout)
    assert_array_equal(valid_pixels(pack("a.tif")), np.where(VALID, pixels, np.nan))


def test_a_set_follows_its_sidecars_but_not_a_viewers_statistics(noise, pack):
    write("a.tif", noise(1, 12, 14))
    pack("a.tif", "out")
    band = '<PAMDataset><PAMRasterBand band="1">{}</PAMRasterBand></PAMDataset>'
    Path("a.tif.aux.xml").write_text(band.format("<Metadata/>"))
    pack("a.tif", "out")
    Path("a.tif.aux.xml").write_text(band.format("<Description>nir</Description>"))
    with pytest.raises(UserError, match="have changed"):
        pack("a.tif", "out")
    assert pack("a.tif").channel_names == ["nir"]


@pytest.mark.parametrize("profile", ["GDALGeoTIFF", "BASELINE"])
def test_scales_and_offsets_are_applied(profile, noise, pack, only_image):
    counts = noise(2, 12, 14) * VALID
    for year, added in ((2021, 0), (2023, 1000)):
        tags = {"scales": [1e-4, 2e-4], "offsets": [-1e-4 * added, -2e-4 * added]}
        write(f"{year}.tif", (counts + added * VALID).astype("uint16"), tags=tags, nodata=0, profile=profile)
    source = pack(".")
    for slot in range(2):
        assert_allclose(valid_pixels(source, slot), np.where(VALID, counts * [[[1e-4]], [[2e-4]]], np.nan), rtol=1e-6)
    assert_array_equal(only_image("2021.tif", as_stored=True), counts, strict=True)
    write("untagged.tif", counts + 1)
    with pytest.raises(UserError, match=r"untagged\.tif: it holds uint16"):
        pack(".", pattern="none", out="../mixed")


def test_imagejs_signed_values_are_restored(noise, only_image):
    plane = noise(6, 7, dtype="int16") - 500
    calibration = {"cf": 0, "c0": -32768, "c1": 1}
    tifffile.imwrite("a.tif", (plane.astype(int) + 32768).astype("uint16"), imagej=True, metadata=calibration)
    assert_array_equal(only_image("a.tif"), plane[None])


def test_offsets_that_a_converter_copied_have_to_agree(noise, pack):
    for name, offset in (("a.tif", 0), ("b.tif", 0), ("c.tif", -0.1)):
        write(name, noise(1, 12, 14))
        with rasterio.open(name, "r+") as file:
            file.update_tags(scale_factor=1e-4, add_offset=offset)
    with pytest.raises(UserError, match=r"1 of the.*\n.*c\.tif.*add_offset -0\.1.*--as-stored"):
        pack(".")


def test_a_mask_does_not_change_the_units_that_weights_know(noise, pack):
    pixels, named = noise(2, 12, 14, dtype="uint8"), {"descriptions": ["red", "nir"]}
    write("plain.tif", pixels, tags=named), write("masked.tif", pixels, VALID, named)
    write("floats.tif", pixels.astype("float32"), tags=named)
    plain, masked, floats = (pack(f"{name}.tif") for name in ("plain", "masked", "floats"))
    assert masked.manifest.dtype == "float32"
    for trained, given in ((plain, masked), (masked, plain)):
        description = Description(ViTConfig(), sources=[TrainedSource.of(trained)])
        assert choose_scaling(description, given, ["red", "nir"], None, None).statistics == trained.manifest.channels
        assert choose_scaling(description, floats, ["red", "nir"], None, None) is None


def test_bands_with_their_own_nodata_values_are_joined(noise, pack):
    pixels = noise(2, 12, 14, dtype="int16")
    write("a_B1.tif", np.where(VALID, pixels[:1], np.int16(-9999)), nodata=-9999)
    write("a_B2.tif", pixels[1:] * VALID, nodata=0)
    assert_array_equal(valid_pixels(pack(".", pattern="band")), np.where(VALID, pixels, np.nan))


@pytest.mark.parametrize(("dtype", "bits"), [("uint8", 8), ("uint16", 16)])
def test_white_is_zero_is_turned_round_but_not_for_imagej(dtype, bits, noise, only_image):
    plane = noise(6, 7, dtype=dtype)
    tifffile.imwrite("a.tif", 2**bits - 1 - plane, photometric="miniswhite")
    tifffile.imwrite("fiji.tif", plane, photometric="miniswhite", imagej=True)
    for name in ("a.tif", "fiji.tif"):
        assert_array_equal(only_image(name), plane[None], strict=True)


@pytest.mark.parametrize(
    ("photometric", "stored"),  # red 200, green 100, blue 50, by the formulas of JPEG and of the CIE under D50
    [
        ("ycbcr", (124, 86, 182)),
        ("separated", (55, 155, 205, 0)),
        ("cielab", (138, 38, 46)),
        ("icclab", (138, 166, 174)),
    ],
)
def test_coded_colours_become_red_green_and_blue(photometric, stored, only_image):
    options = {"subsampling": (1, 1)} if photometric == "ycbcr" else {}
    tifffile.imwrite("a.tif", np.full((6, 7, len(stored)), stored, "uint8"), photometric=photometric, **options)
    assert_allclose(only_image("a.tif")[:, 0, 0], [200, 100, 50], atol=3)


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp"])
def test_indices_into_different_palettes_are_not_mixed(suffix, noise, pack):
    def save(name, palette):
        picture = Image.fromarray(noise(6, 7, dtype="uint8"))
        picture.putpalette(palette.astype("uint8").tobytes())
        picture.save(f"set/{name}.{suffix}")

    Path("set").mkdir()
    save("1", np.outer(np.arange(256), [0, 1, 0])), save("2", np.outer(np.arange(256), [1, 0, 1]))
    assert pack("set").count() == 2  # these only tint
    save("3", noise(256, 3, dtype="uint8"))
    with pytest.raises(UserError, match=rf"3\.{suffix}: .*palette.*--as-stored"):
        pack("set")
    assert pack("set", as_stored=True).count() == 3


@pytest.mark.parametrize(("dtype", "fill"), [("float32", -3.4e38), ("float32", 9.96921e36), ("float64", -1e30)])
def test_huge_fills_are_missing(dtype, fill, noise, save, pack):
    plane = noise(12, 14, dtype=dtype)
    save("a.tif", np.where(VALID, plane, fill))
    assert_array_equal(valid_pixels(pack("a.tif"))[0], np.where(VALID, plane, np.nan))


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        *(("float32", -9999), ("int16", -32768), ("int16", -999), ("uint16", 65535), ("uint16", 0)),
        *(("float32", -8888), ("float32", 999999), ("int32", -(10**9))),
    ],
)
def test_a_likely_fill_is_refused_with_the_option_that_declares_it(dtype, fill, noise, pack):
    pixels = noise(2, 12, 14, dtype=dtype) + 300
    write("a.tif", np.where(VALID, pixels, fill).astype(dtype))
    with pytest.raises(UserError, match=f"--nodata {fill},"):
        pack("a.tif")
    assert_array_equal(valid_pixels(pack("a.tif", nodata=fill)), np.where(VALID, pixels, np.nan))
    assert pack("a.tif", as_stored=True).count() == 1


def test_a_map_of_8_bits_has_a_border_of_zeros_but_one_of_classes_has_none(noise, pack):
    write("scene.tif", (noise(3, 12, 14, dtype="uint8") // 2 + 40) * VALID)
    with pytest.raises(UserError, match="--nodata 0,"):
        pack("scene.tif")
    write("classes.tif", (noise(1, 12, 14, dtype="uint8") % 4 * 10 + 40) * VALID)
    assert pack("classes.tif").count() == 1


def test_no_infinity_or_declared_value_hides_a_fill(noise, save, pack):
    plane = np.where(VALID, noise(12, 14, dtype="float32"), np.finfo("float32").min)
    plane[-1, -1] = -np.inf
    save("a.tif", plane)
    assert pack("a.tif").manifest.channels[0].min > 0
    plane[-1] = -9999
    write("b.tif", np.where(VALID, plane, np.float32(-32768))[None])
    with pytest.raises(UserError, match=r"-9999.*nodata value is -32768"):
        pack("b.tif", nodata=-32768)


def test_saturation_darkness_depth_and_counts_are_no_fills(noise, save, pack):
    slope = np.arange(12 * 14).reshape(1, 12, 14)
    save("glare.tif", (70_000 - 400 * slope).clip(0, 65535).astype("uint16"))
    save("dark.tif", (noise(1, 12, 14) + 300) * VALID)
    save("binary.tif", np.uint16(65535) * ~VALID)
    write("sea.tif", (50 * slope - 9999).astype("int16"))
    write("counts.tif", noise(1, 12, 14) % 9 * VALID)
    for path in list(Path().glob("*.tif")):
        assert pack(path).count() == 1


def test_a_set_of_the_first_release_is_added_to_as_it_was_read(noise, pack):
    tags = {"scales": [1e-4], "offsets": [0]}
    write("a.tif", noise(1, 12, 14), tags=tags), write("b.tif", noise(1, 12, 14), tags=tags)
    pack("a.tif", "out", as_stored=True)
    (path,) = Path("out/index").glob("_record*")
    record = json.loads(path.read_text())
    del record["options"]["as_stored"], record["layout"]["colours"], record["layout"]["stated"]
    path.write_text(json.dumps(record))
    source = pack("b.tif", "out", append=True)
    assert (source.count(), source.manifest.dtype) == (2, "uint16")
