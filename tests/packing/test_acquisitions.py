"""Sets of files, stated channel names, stage positions, unfinished acquisitions and slide photographs."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal
from PIL import Image

from icvit.errors import UserError

OME = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{}">{}</OME>'


def ome_image(name, channels, data="", frames=1, shape=(6, 7), kind="uint16"):
    return (
        f'<Image Name="{name}"><Pixels DimensionOrder="XYCZT" Type="{kind}" SizeY="{shape[0]}" SizeX="{shape[1]}" '
        f'SizeC="{len(channels)}" SizeZ="1" SizeT="{frames}">'
        + "".join(f'<Channel Name="{channel}"/>' for channel in channels)
        + f"{data}</Pixels></Image>"
    )


def write_set(pixels, described_in):
    """(fields, T, C, H, W) in a file for each plane, whose names look like channels and frames of their own."""
    names = {index: "f{}_t{}_ch{}.ome.tif".format(*index) for index in np.ndindex(pixels.shape[:3])}
    plane = '<TiffData FirstT="{1}" FirstC="{2}"><UUID FileName="{name}">urn:uuid:{name}</UUID></TiffData>'
    data = [[plane.format(*index, name=names[index]) for index in names if index[0] == f] for f in range(len(pixels))]
    body = "".join(ome_image("field", ["dna", "er"], "".join(planes), pixels.shape[1]) for planes in data)
    holder = {"master": names[0, 0, 0]}.get(described_in, "run.companion.ome")
    Path("set").mkdir()
    for index, name in names.items():
        whole = described_in == "each" or name == holder
        text = OME.format(name, body if whole else f'<BinaryOnly MetadataFile="{holder}" UUID="urn:uuid:{holder}"/>')
        tifffile.imwrite(
            f"set/{name}", pixels[index], description=text * (described_in != "companion alone"), metadata=None
        )
    if "companion" in described_in:
        Path("set", holder).write_text(OME.format(holder, body))


@pytest.mark.parametrize("described_in", ["master", "each", "companion", "companion alone"])
def test_an_ome_set_is_read_once_from_its_folder_or_any_member(described_in, noise, pack, images):
    pixels = noise(2, 2, 2, 6, 7)
    write_set(pixels, described_in)
    members = ["set/f0_t0_ch0.ome.tif", "set/f1_t1_ch1.ome.tif"] * (described_in != "companion alone")
    for source in ("set", *members, *Path("set").glob("*.ome")):
        packed = pack(source, reduce="max")
        assert packed.channel_names == ["dna", "er"]
        assert_array_equal(list(images(packed).values()), pixels.max(axis=1))
    Path("set/f1_t1_ch0.ome.tif").unlink()
    with pytest.raises(UserError, match=r"f1_t1_ch0\.ome\.tif is missing"):
        pack("set", reduce="max")


def test_a_row_that_names_any_file_of_a_set_gives_that_image_once(noise, pack, images):
    pixels = noise(2, 1, 2, 6, 7)
    write_set(pixels, "master")
    Path("set/a.csv").write_text("path\nf1_t0_ch1.ome.tif\nf0_t0_ch0.ome.tif\nf0_t0_ch1.ome.tif")
    assert_array_equal(list(images(pack("set/a.csv")).values()), pixels[::-1, 0])
    Path("set/b.csv").write_text("FileName_A,Frame_A,FileName_B,Frame_B\nf1_t0_ch1.ome.tif,0,f1_t0_ch0.ome.tif,0")
    assert_array_equal(*images(pack("set/b.csv")).values(), pixels[1, 0, ::-1])


def write_stack(path, planes, **summary):
    """A Micro-Manager file of `planes` by (channel, slice, frame, position): a TIFF with a header of its own."""
    about = json.dumps(
        {"MicroManagerVersion": "2", "Frames": 1, "Channels": len(summary["ChNames"])} | summary
    ).encode()
    with tifffile.TiffWriter(path) as file:
        file.filehandle.write(bytes(1024))
        for pixels in planes.values():
            file.write(pixels, metadata=None, extratags=[(51123, "s", 0, '{"PixelSizeUm": 0.65}', True)])
    with tifffile.TiffFile(path) as file:
        index = [(*place, page.offset) for place, page in zip(planes, file.pages, strict=True)] + [(0,) * 5]
    with Path(path).open("r+b") as file:
        end = file.seek(0, 2)
        file.write(struct.pack("<II", 3453623, len(index)) + np.array(index, "<u4").tobytes())
        display = file.tell()
        file.write(struct.pack("<II", 347834724, 2) + b"{}")
        file.seek(8)
        file.write(struct.pack("<8I", 54773648, end, 483765892, display, 0, 0, 2355492, len(about)) + about)


def test_micro_manager_positions_are_images_also_across_a_files_end(noise, pack, images):
    pixels = noise(2, 1, 3, 2, 6, 7)  # channel, slice, frame, position
    places = sorted(np.ndindex(pixels.shape[:4]), key=lambda place: place[::-1][1:])[:-1]  # stopped within frame 2
    for name, some in (("run_MMStack.ome.tif", places[:5]), ("run_MMStack_1.ome.tif", places[5:])):
        write_stack(name, {place: pixels[place] for place in some}, ChNames=["a", "b"], Frames=100, Positions=2)
    found = images(pack(".", reduce="each"))
    assert [id.partition("#")[2] for id in found] == ["s0#t0", "s0#t1", "s0#t2", "s1#t0", "s1#t1"]
    assert_array_equal(list(found.values()), pixels[:, 0].transpose(2, 1, 0, 3, 4).reshape(6, 2, 6, 7)[:5])


def test_a_micro_manager_channel_may_have_one_slice_and_the_last_position_none(noise, pack, only_image, capsys):
    stack, bright = noise(3, 6, 7), noise(6, 7)
    planes = {(0, z, 0, 0): stack[z] for z in range(3)} | {(1, 1, 0, 0): bright}
    about = {"ChNames": ["GFP", "BF"], "Slices": 3, "Positions": 4}
    write_stack("run_MMStack_Pos0.ome.tif", planes, **about)
    write_stack("run_MMStack_Pos1.ome.tif", {(0, 0, 0, 1): bright}, **about)
    assert_array_equal(only_image(".", reduce="max"), [stack.max(axis=0), bright])
    assert "1 images that were stopped" in capsys.readouterr().err
    Path("run_MMStack_Pos0.ome.tif").write_bytes(Path("run_MMStack_Pos0.ome.tif").read_bytes()[:-400])
    with pytest.raises(UserError, match="Pos0"):
        pack("run_MMStack_Pos0.ome.tif", reduce="max")


@pytest.mark.parametrize("data", ["<TiffData/>", '<TiffData IFD="0" PlaneCount="20"/>'])
def test_an_ome_time_lapse_that_was_stopped_gives_its_whole_frames(data, noise, pack, images):
    planes, text = noise(7, 6, 7), OME.format("a", ome_image("lapse", ["a", "b"], data, frames=10))
    tifffile.imwrite("a.ome.tif", planes, description=text, metadata=None, photometric="minisblack")
    assert_array_equal(list(images(pack("a.ome.tif", reduce="each")).values()), planes[:6].reshape(3, 2, 6, 7))


def qpi(kind, name=""):
    tag = "PerkinElmer-QPI-ImageDescription"
    text = f'<?xml version="1.0" encoding="utf-16"?><{tag}><ImageType>{kind}</ImageType><Name>{name}</Name></{tag}>'
    return {"description": text, "software": "PerkinElmer-QPI"}


def write_pages(path, *pages):
    with tifffile.TiffWriter(path) as file:
        for pixels, options in pages:
            file.write(pixels, **{"metadata": None} | options)


def write_store(path, series):
    """As bioformats2raw does, from (name, channels, (C, H, W))."""
    store = zarr.create_group(path, zarr_format=2, attributes={"bioformats2raw.layout": 3})
    for number, (_, _, pixels) in enumerate(series):
        group = store.create_group(str(number), attributes={"multiscales": [{"datasets": [{"path": "0"}]}]})
        group.create_array("0", data=pixels[None, :, None])
    Path(path, "OME").mkdir()
    images = (ome_image(name, channels, kind=pixels.dtype.name) for name, channels, pixels in series)
    Path(path, "OME/METADATA.ome.xml").write_text(OME.format("store", "".join(images)))


NAMING = {
    "qptiff": lambda path, names, planes: write_pages(
        path, *((plane, qpi("FullResolution", name)) for name, plane in zip(names, planes, strict=True))
    ),
    "tiff": lambda path, names, planes: write_pages(
        path, *((p, {"description": json.dumps({"channel.target": n})}) for n, p in zip(names, planes, strict=True))
    ),
    "zarr": lambda path, names, planes: write_store(path, [("field", names, planes)]),
    "ome.tif": lambda path, names, planes: write_stack(
        path, {(c, 0, 0, 0): plane for c, plane in enumerate(planes)}, ChNames=names
    ),
}


@pytest.mark.parametrize("suffix", NAMING)
def test_stated_names_keep_channels_from_swapping(suffix, noise, pack, images):
    pixels = noise(2, 2, 6, 7)
    NAMING[suffix](f"1.{suffix}", ["CD8", "DAPI"], pixels[0])
    NAMING[suffix](f"2.{suffix}", ["DAPI", "CD8"], pixels[1, ::-1])
    source = pack(".")
    assert source.channel_names == ["CD8", "DAPI"]
    assert_array_equal(list(images(source).values()), pixels)


def test_numbered_channel_files_follow_the_names_within_them(noise, pack, images):
    pixels = noise(2, 2, 6, 7)
    for day, order in enumerate(([0, 1], [1, 0])):
        for number, c in enumerate(order):
            about = json.dumps({"Channel": ["DAPI", "GFP"][c]})
            options = (
                {"imagej": True, "metadata": {"Info": about}} if day else {"extratags": [(51123, "s", 0, about, True)]}
            )
            tifffile.imwrite(f"day{day}_img_channel00{number}.tif", pixels[day, c], **options)
    assert_array_equal(list(images(pack(".", pattern="c")).values()), pixels)


def ndpi(lens):
    return {"extratags": [(271, "s", 0, "Hamamatsu", True), (65420, "I", 1, 1, True), (65421, "f", 1, lens, True)]}


def scn(*sizes):
    view = '<image name="x"><pixels><dimension r="0" ifd="{}"/></pixels><view sizeX="{}" sizeY="{}"/></image>'
    images = "".join(view.format(page, *size) for page, size in enumerate(sizes))
    return {"description": f'<scn><collection sizeX="9000" sizeY="5000">{images}</collection></scn>'}


TILED, APERIO = {"tile": (16, 16)}, "Aperio Image Library\n"
SLIDES = {  # the options of the scan (a tuple of one), and of the photographs
    "a.svs": [(TILED | {"description": APERIO + "|MPP = 0.25"},), {}, {"description": APERIO + "label 9x9"}],
    "strips.svs": [({"description": APERIO},), {"description": APERIO + "label 9x9"}, {"description": "macro 9x9"}],
    "a.qptiff": [(qpi("FullResolution"),), qpi("Thumbnail"), qpi("Overview"), qpi("Label")],
    "ndpi.tif": [(ndpi(20),), ndpi(-1), ndpi(-2)],
    "a.scn": [scn((9000, 5000), (400, 300)), ({},)],
    "a.ome.tif": [{"metadata": {"Name": "x.vsi [Overview]"}}, ({"metadata": {"Name": "label-free"}},)],
    "numbered.ome.tif": [({"metadata": {"Name": "20x_01"}},), {"metadata": {"Name": "Label_01"}}],
    "ndpi.ome.tif": [({"metadata": {"Name": "x.ndpi"}},), {"metadata": {"Name": "macro mask image"}}],
    "label_first.tif": [{}, (TILED,)],
    "a.bif": [
        {"description": "Label Image", "software": "Ventana", "extratags": [(700, "B", 0, b"<iScan/>", True)]},
        (TILED | {"description": "level=0 mag=20 quality=90"},),
    ],
    "unnamed.ome.tif": [(TILED | {"metadata": {}},), {"metadata": {}}, {"metadata": {}}],
}


@pytest.mark.parametrize("name", SLIDES)
def test_a_slides_photographs_are_never_packed(name, noise, only_image, capsys):
    scan = noise(48, 64, 3, dtype="uint8")
    pages = [
        (scan, options[0]) if isinstance(options, tuple) else (noise(41 - number, 37, 3, dtype="uint8"), options)
        for number, options in enumerate(SLIDES[name])
    ]
    write_pages(name, *pages)
    assert_array_equal(only_image(name), scan.transpose(2, 0, 1))
    assert "label, overview and thumbnail pictures" in capsys.readouterr().err


def test_photographs_in_a_store_or_beside_a_slide_are_not_packed_either(noise, pack):
    names = ("", "label image", "macro image")
    write_store("set/a.zarr", [(name, "rgb", noise(3, 6, 7, dtype="uint8")) for name in names])
    for name in ("b.tif", "b_label.jpg", "b.macro.png"):
        Image.fromarray(noise(6, 7, 3, dtype="uint8")).save(f"set/{name}")
    write_pages("set/c.ome.tif", (noise(6, 7, 3, dtype="uint8"), {"metadata": {"Name": "label image"}}))
    Path("set/a.zarr/OME/METADATA.ome.xml").write_text(
        OME.format("store", "".join(ome_image(name, ["c0", "c1", "c2"], kind="uint8") for name in names))
    )
    assert pack("set").table()["id"].to_pylist() == ["a.zarr/0", "b.tif"]


@pytest.mark.parametrize("pattern", [None, "none"])
@pytest.mark.parametrize(
    "name", ["a_label.jpg", "label_a.jpg", "a_label_01.png", "labels/a.jpg", "a_files/macro.jpg", "a_label.svs"]
)
def test_a_label_near_its_slide_is_not_packed_whatever_the_pattern(name, pattern, noise, pack):
    for path in map(Path, ("set/a.svs", "set/label-free.png", f"set/{name}")):
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(noise(6, 7, 3, dtype="uint8")).save(path, "TIFF" if path.suffix == ".svs" else None)
    assert pack("set", pattern=pattern).table()["id"].to_pylist() == ["a.svs", "label-free.png"]


def test_the_parts_of_a_mirax_slide_are_no_images(noise, pack):
    Path("set/a").mkdir(parents=True)
    for name in ("a.mrxs", "a/Data0001.dat"):
        Image.fromarray(noise(6, 7, 3, dtype="uint8")).save(f"set/{name}", "JPEG")
    with pytest.raises(UserError, match=r"a\.mrxs: icvit does not read"):
        pack("set")


def write_chunked(pixels, version):
    about = {"multiscales": [{"axes": [{"name": axis} for axis in "cyx"], "datasets": [{"path": "0"}]}]}
    group = zarr.create_group("a.zarr", zarr_format=version, attributes=about)
    group.create_array("0", data=pixels, chunks=(1, 4, 4))
    return sorted(path for path in Path("a.zarr/0").rglob("*") if path.is_file() and path.name[0].isdecimal())


@pytest.mark.parametrize("version", [2, 3])
def test_a_half_copied_zarr_image_is_refused(version, noise, pack):
    pixels = noise(2, 8, 8)
    chunks = write_chunked(pixels, version)
    chunks.pop().unlink()
    with pytest.raises(UserError, match=r"a\.zarr.*half copied.*--nodata 0"):
        pack("a.zarr")
    assert pack("a.zarr", nodata=0).manifest.channels[1].min > 0
    for chunk in chunks:
        chunk.unlink()
    with pytest.raises(UserError, match="has no chunks"):
        pack("a.zarr", nodata=0)


def test_the_zeros_of_a_dim_image_do_not_excuse_lost_chunks(noise, pack):
    write_chunked(noise(2, 8, 8) % 9, 3).pop().unlink()
    with pytest.raises(UserError, match="half copied"):
        pack("a.zarr")


def test_a_zarr_image_with_empty_areas_is_whole(noise, only_image):
    pixels = np.zeros((2, 12, 12), "uint16")
    pixels[:, 1:6, 2:7] = noise(2, 5, 5)
    assert len(write_chunked(pixels, 3)) < 18
    assert_array_equal(only_image("a.zarr"), pixels)


def test_a_store_that_lost_a_series_or_its_hidden_files_is_refused(noise, pack):
    write_store("set/a.zarr", [("field", "ab", noise(2, 6, 7))] * 2)
    shutil.rmtree("set/a.zarr/1")
    with pytest.raises(UserError, match=r"a\.zarr/1"):
        pack("set")
    Path("set/a.zarr/.zgroup").unlink()
    with pytest.raises(UserError, match=r"a\.zarr"):
        pack("set")
