import csv
import json
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from support import REAL_DATA, needs_real_data

from icvit.errors import UserError
from icvit.packing.readers import arrays


def nodata_tag(text):
    return [(42113, "s", 0, text, True)]


@needs_real_data
def test_real_samples_have_their_known_channels_and_means(pack):
    folder = REAL_DATA / "formats"
    rows = list(csv.DictReader((folder / "expected.csv").read_text().splitlines()))
    assert len(rows) == 14
    for row in rows:
        Path("one.csv").write_text("path\n" + ";".join(str(folder / name) for name in row["path"].split(";")))
        stack = row["n_z"] != "1" or row["n_t"] != "1"
        manifest = pack("one.csv", reduce="mean" if stack else None).manifest
        assert len(manifest.channels) == int(row["n_channels"]), row["path"]
        assert manifest.dtype == ("float32" if stack else row["dtype"])
        assert (manifest.height[0], manifest.width[0]) == (int(row["height"]), int(row["width"]))
        expected = [float(mean) for mean in row["channel_means_valid"].split(";")]
        assert_allclose([channel.mean for channel in manifest.channels], expected, rtol=1e-6, err_msg=row["path"])


def write_in_random_layout(rng, image, stem):
    """(C, H, W) -> a file name, and the --axes that it needs."""
    kind = rng.choice(["npy", "planar", "interleaved", "pages", "ome"])
    if kind == "npy":
        order = rng.permutation(3)
        stored = image.transpose(order).astype(image.dtype.newbyteorder(rng.choice(["<", ">"])), rng.choice(["C", "F"]))
        np.save(f"{stem}.npy", stored)
        return f"{stem}.npy", "".join("CYX"[axis] for axis in order)
    options = {
        "photometric": "minisblack",
        "byteorder": str(rng.choice(["<", ">"])),
        "bigtiff": bool(rng.integers(2)),
        "compression": [None, "lzw", "zlib", "zstd", "packbits", "lzma"][rng.integers(6)],
        **({"tile": (16, 32)} if rng.integers(2) else {"rowsperstrip": int(rng.integers(1, 9))}),
    }
    options["predictor"] = options["compression"] in ("lzw", "zlib") and image.itemsize < 8
    if kind in ("pages", "ome") or len(image) == 1:
        options |= {"metadata": {"axes": "CYX"}, "ome": kind == "ome"}
    else:
        options |= {"metadata": None, "planarconfig": "separate" if kind == "planar" else "contig"}
        image = image if kind == "planar" else image.transpose(1, 2, 0)
    tifffile.imwrite(f"{stem}.tif", image, **options)
    return f"{stem}.tif", None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(150))
def test_random_shapes_types_and_layouts_survive_bit_for_bit(seed, pack, images, only_image):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(rng.choice(["uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64"]))
    shape = (rng.integers(1, 7), rng.integers(2, 50), rng.integers(2, 50))
    image = np.frombuffer(rng.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)  # floats get NaNs too
    if dtype == "float64":
        image = rng.normal(0, 1e9, shape)
    name, axes = write_in_random_layout(rng, image, "image")
    whole = only_image(name, axes=axes)
    assert (whole.dtype, whole.shape, whole.tobytes()) == (dtype, shape, image.tobytes())
    side = int(rng.integers(8, 30))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("icvit.packing.plan.BLOCK_BYTES", 1)  # each tile is a window read of its own
        patch.setattr(arrays, "MAPPED_BYTES", 300)
        covered = np.zeros(shape[1:], bool)
        for id, tile in images(pack(name, axes=axes, tile=side)).items():
            y, x = map(int, id.partition("#y")[2].split("x"))
            assert tile.tobytes() == image[:, y : y + side, x : x + side].tobytes()
            covered[y : y + side, x : x + side] = True
    assert covered.all()


@pytest.mark.parametrize("dialect", [{"imagej": True}, {"ome": True}, {"ome": True, "compression": "zlib"}])
def test_stacks_are_reduced_as_told_and_never_taken_for_channels(dialect, save, noise, pack, images, only_image):
    stack = save("stack.tif", noise(4, 3, 2, 6, 7), "TZCYX", **dialect)
    with pytest.raises(UserError, match=r"4 frames along T.*--reduce"):
        pack("stack.tif", reduce="z=max")
    assert_array_equal(only_image("stack.tif", reduce="max"), stack.max(axis=(0, 1)), strict=True)
    assert_array_equal(only_image("stack.tif", reduce="middle"), stack[2, 1], strict=True)
    assert_allclose(
        only_image("stack.tif", reduce="z=max,t=mean"), stack.max(axis=1).mean(axis=0).astype("f4"), strict=True
    )
    each = images(pack("stack.tif", reduce="z=max,t=each"))
    assert list(each) == [f"stack.tif#t{frame}" for frame in range(4)]
    assert_array_equal(list(each.values()), stack.max(axis=1))


def test_ambiguous_axes_are_refused_with_the_option_that_settles_them(noise, pack, only_image, images):
    image = noise(6, 7, 5)
    tifffile.imwrite("plain.tif", image)
    np.save("plain.npy", image)
    for name in ("plain.tif", "plain.npy"):
        with pytest.raises(UserError, match=r"6 x 7 x 5.*--axes"):
            pack(name)
        with pytest.raises(UserError, match="--axes ZCYX does not fit"):
            pack(name, axes="ZCYX")
        assert_array_equal(only_image(name, axes="YXC"), image.transpose(2, 0, 1))
    assert len(images(pack("plain.npy", axes="NYX"))) == 6


def test_axes_cannot_turn_colours_into_a_width(noise, pack):
    Image.fromarray(noise(6, 7, 3, dtype="uint8")).save("colour.png")
    with pytest.raises(UserError, match="states its axes as YXC"):
        pack("colour.png", axes="CYX")


def test_planes_written_one_by_one_are_not_dropped(noise, pack, only_image):
    image = noise(3, 6, 7)
    for plane in image:
        tifffile.imwrite("loose.tif", plane, append=True)
    with pytest.raises(UserError, match="--axes"):
        pack("loose.tif")
    assert_array_equal(only_image("loose.tif", axes="CYX"), image)


def test_every_series_is_a_sample_and_channels_are_matched_by_name(noise, pack, images):
    first, second = noise(2, 6, 7), noise(2, 8, 9)
    with tifffile.TiffWriter("two.ome.tif") as file:
        file.write(first, metadata={"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}})
        file.write(second, metadata={"axes": "CYX", "Channel": {"Name": ["GFP", "DAPI"]}})
    source = pack("two.ome.tif")
    assert source.channel_names == ["DAPI", "GFP"]
    assert_array_equal(images(source)["two.ome.tif#s0"], first)
    assert_array_equal(images(source)["two.ome.tif#s1"], second[::-1])
    assert_array_equal(images(pack("two.ome.tif", channels="GFP"))["two.ome.tif#s0"], first[1:])
    assert_array_equal(images(pack("two.ome.tif", channels="dna,tag"))["two.ome.tif#s1"], second[::-1])
    with pytest.raises(UserError, match="the name of another"):
        pack("two.ome.tif", channels="GFP,dna")


def test_overviews_are_not_samples(noise, only_image):
    image = noise(32, 48)
    with tifffile.TiffWriter("pyramid.tif") as file:
        file.write(image, metadata=None)
        file.write(image[::2, ::2], subfiletype=1, metadata=None)
        file.write(image[:5, :5], subfiletype=1, metadata=None)
    assert_array_equal(only_image("pyramid.tif"), image[None])


def test_a_multi_file_ome_tiff_is_packed_once_and_only_when_whole(noise, pack, only_image):
    image = noise(2, 6, 7)
    planes = "".join(
        f'<TiffData FirstC="{c}" IFD="0" PlaneCount="1"><UUID FileName="{c}.ome.tif">urn:uuid:{c}</UUID></TiffData>'
        for c in range(2)
    )
    Path("set").mkdir()
    for c in range(2):
        xml = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{c}">'
            '<Image ID="Image:0"><Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="7" SizeY="6" SizeC="2" SizeZ="1" '
            f'SizeT="1"><Channel Name="a"/><Channel Name="b"/>{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(f"set/{c}.ome.tif", image[c], description=xml, metadata=None)
    assert_array_equal(only_image("set"), image)
    Path("set/1.ome.tif").unlink()
    with pytest.raises(UserError, match="incomplete"):
        pack("set")


def test_channel_names_come_from_imagej_and_gdal(save, pack):
    save("fiji.tif", imagej=True, metadata={"Labels": ["dna", "actin"]})
    items = "".join(f'<Item name="DESCRIPTION" sample="{n}" role="description">B{n}</Item>' for n in (1, 0))
    save(
        "geo.tif",
        axes="SYX",
        planarconfig="separate",
        extratags=[(42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>", True)],
    )
    assert pack("fiji.tif").channel_names == ["dna", "actin"]
    assert pack("geo.tif").channel_names == ["B0", "B1"]


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("planes", [1, 2, 3, 4])
def test_png_keeps_every_plane_and_bit(planes, dtype, noise, only_image):
    image = noise(6, 7, planes, dtype=dtype)
    Path("a.png").write_bytes(imagecodecs.png_encode(image.squeeze()))
    assert_array_equal(only_image("a.png"), image.transpose(2, 0, 1), strict=True)


def test_palette_png_gives_its_indices_and_jpeg_its_colours(noise, only_image):
    indices = noise(6, 7, dtype="uint8")
    picture = Image.fromarray(indices)
    picture.putpalette([level for index in range(256) for level in (0, 255 - index, 0)])
    picture.save("palette.png", transparency=0)
    assert_array_equal(only_image("palette.png"), indices[None])
    Image.new("RGB", (16, 8), (200, 100, 50)).save("named-wrongly.png", format="JPEG")
    assert_allclose(only_image("named-wrongly.png").mean(axis=(1, 2)), [200, 100, 50], atol=2)


def test_jpeg_compressed_tiff_matches_tifffile(noise, only_image):
    tifffile.imwrite("slide.tif", noise(40, 50, 3, dtype="uint8"), compression="jpeg", tile=(16, 16))
    assert_array_equal(only_image("slide.tif"), tifffile.imread("slide.tif").transpose(2, 0, 1))


def test_nodata_and_nan_stay_out_of_statistics_and_projections(save, noise, pack):
    image = noise(2, 6, 7, dtype="float32") - 2000
    image[0, 0, :3], image[1, 0, 0], image[1, 1, 1] = -9999, np.nan, np.inf
    valid = np.where(np.isfinite(image) & (image != -9999), image, np.nan)
    save("a.tif", image, extratags=nodata_tag("-9999"))
    source = pack("a.tif")
    assert_array_equal(source.read_valid(0, 0, [0, 1]), valid)
    for channel, plane in zip(source.manifest.channels, valid.astype(float), strict=True):
        expected = [measure(plane) for measure in (np.nanmean, np.nanstd, np.nanmin, np.nanmax)]
        assert_allclose([channel.mean, channel.std, channel.min, channel.max], expected)
    for mode, project in (("mean", np.nanmean), ("max", np.nanmax)):
        projected = pack("a.tif", axes="ZYX", reduce=mode).read_valid(0, 0, [0])[0]
        assert np.isnan(projected[0, 0])
        assert_allclose(projected[1:], project(valid[:, 1:], axis=0))
        assert_allclose(projected[0, 1:], project(valid[:, 0, 1:], axis=0))


def write_zarr(path, pixels, version, **options):
    zarr = pytest.importorskip("zarr")
    axes = [{"name": name} for name in "tczyx"]
    about = {
        "multiscales": [{"axes": axes, "datasets": [{"path": "0"}]}],
        "omero": {"channels": [{"label": "a"}, {"label": "b"}]},
    }
    group = zarr.create_group(path, zarr_format=version, attributes={"ome": about} if version == 3 else about)
    group.create_array("0", data=pixels, chunks=(1, 1, 1, 4, 4), **options)


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr_image(version, noise, pack, only_image):
    pixels = noise(1, 2, 3, 6, 7)
    write_zarr("a.zarr", pixels, version)
    assert_array_equal(only_image("a.zarr", reduce="max"), pixels[0].max(axis=1))
    assert pack("a.zarr", reduce="max").channel_names == ["a", "b"]


def test_ome_zarr_plate_is_grouped_by_well(noise, pack):
    def write_group(path, attributes):
        Path(path, ".zgroup").write_text('{"zarr_format": 2}')
        Path(path, ".zattrs").write_text(json.dumps(attributes))

    for well in ("A/1", "B/2"):
        for field in "01":
            write_zarr(f"p.zarr/{well}/{field}", noise(1, 2, 1, 6, 7), 2)
        write_group(f"p.zarr/{well}", {"well": {"images": [{"path": "0"}, {"path": "1"}]}})
    write_group("p.zarr", {"plate": {"wells": [{"path": "A/1"}, {"path": "B/2"}]}})
    table = pack("p.zarr", split="50,0,50").table()
    assert table["meta.well"].to_pylist() == ["A1", "A1", "B2", "B2"]
    assert len(table.group_by(["group", "split"]).aggregate([])) == 2


def test_pickles_are_never_loaded(noise, pack):
    np.save("objects.npy", np.array([[{}]]), allow_pickle=True)
    with pytest.raises(UserError, match=r"objects\.npy"):
        pack("objects.npy")
    write_zarr("a.zarr", noise(1, 2, 1, 6, 7), 2)
    about = Path("a.zarr/0/.zarray")
    about.write_text(json.dumps(json.loads(about.read_text()) | {"compressor": {"id": "pickle"}}))
    with pytest.raises(UserError, match=r"a\.zarr: .*pickle"):
        pack("a.zarr")


WRITERS = {
    "plain.tif": lambda path, image: tifffile.imwrite(path, image, photometric="minisblack", metadata={"axes": "CYX"}),
    "pages.tif": lambda path, image: tifffile.imwrite(
        path, image, photometric="minisblack", metadata=None, compression="lzw"
    ),
    "fiji.tif": lambda path, image: tifffile.imwrite(path, image, imagej=True),
    "a.ome.tif": lambda path, image: tifffile.imwrite(path, image, photometric="minisblack", compression="zlib"),
    "a.npy": np.save,
    "a.png": lambda path, image: Image.fromarray(image[0]).save(path),
    "a.jpg": lambda path, image: Image.fromarray(image[0]).save(path),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_a_cut_file_is_refused_or_still_whole(name, noise, only_image):
    WRITERS[name](name, noise(5, 16, 17, dtype="uint8"))
    content, whole = Path(name).read_bytes(), only_image(name, axes="CYX")
    cuts = list(range(0, len(content), len(content) // 40))
    if name.endswith(".tif"):
        with tifffile.TiffFile(name) as file:
            cuts += [page.offset for page in file.pages]
    for cut in cuts:
        Path(name).write_bytes(content[:cut])
        try:
            assert_array_equal(only_image(name, axes="CYX"), whole, err_msg=f"cut at {cut}")
        except UserError as error:
            assert name in str(error)


def test_limits_are_checked_from_headers(noise, pack):
    content = bytearray(imagecodecs.png_encode(noise(6, 7)))
    content[16:24] = struct.pack(">II", 10**5, 10**5)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("huge.png").write_bytes(content)
    np.save("deep.npy", noise(1001, 2, 2))
    tifffile.imwrite("scene.tif", shape=(40_000, 40_000), dtype="uint8")  # sparse on disk
    for name, options, message in [
        ("huge.png", {}, "above the limit"),
        ("deep.npy", {"axes": "CYX"}, "1001 channels"),
        ("scene.tif", {}, "Pass --tile"),
        ("scene.tif", {"tile": 2}, "20,000,000 samples"),
    ]:
        with pytest.raises(UserError, match=message):
            pack(name, **options)
