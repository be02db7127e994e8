from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import REAL_DATA, needs_real_data

from bench.vendor_files import write_czi, write_lif, write_mcd, write_nd2
from icvit.errors import UserError
from icvit.packing.readers import base

czifile, liffile, nd2, readimc = map(pytest.importorskip, ("czifile", "liffile", "nd2", "readimc"))

NAMES = ["DAPI", "GFP"]
REAL_CZI, REAL_MCD = (REAL_DATA / "vendor" / name for name in ("xyz__multiple_images.czi", "20210305_NE_mockData1.mcd"))


def pixel_sizes(source):
    rows = pq.read_table(next(Path(source.address).glob("index/*.parquet")))
    return set(zip(rows["pixel_size_y"].to_pylist(), rows["pixel_size_x"].to_pylist(), strict=True))


def czi_blocks(pixels):
    """Of (S, T, Z, C, H, W)."""
    return [(pixels[index], dict(zip("STZC", index, strict=True))) for index in np.ndindex(pixels.shape[:4])]


@needs_real_data
def test_the_real_czi_has_its_stated_means(pack, images):
    source = pack(REAL_CZI, reduce="mean")
    assert source.channel_names == ["ChA"]
    assert_allclose([image.mean() for image in images(source).values()], [13530.3, 12310.9], atol=0.06)


@needs_real_data
def test_the_real_mcd_has_its_stated_means(pack, images):
    source = pack(REAL_MCD)
    found = list(images(source).values())
    assert [name[:11] for name in source.channel_names[:3]] == ["Ag107_107Ag", "Pr141_Cytok", "Sm147_Lamin"]
    assert [image.shape for image in found] == [(5, 60, 60), (5, 51, 64), (5, 43, 50)]
    assert_allclose(found[2].mean(axis=(1, 2)), [12.014, 19.780, 9.102, 5.044, 4.022], atol=6e-4)


@needs_real_data
@pytest.mark.parametrize("real", [REAL_CZI, REAL_MCD])
@pytest.mark.parametrize("share", [0.001, 0.3, 0.6, 0.9, 0.9999])
def test_a_truncated_real_file_is_refused_by_name(real, share, pack):
    content = real.read_bytes()
    Path(f"cut{real.suffix}").write_bytes(content[: int(share * len(content))])
    with pytest.raises(UserError, match=rf"cut\{real.suffix}: .*(cut short|damaged)"):
        pack(f"cut{real.suffix}", reduce="max")


def test_czi_scenes_slices_and_frames_are_what_czifile_reads(noise, pack, images):
    pixels = noise(2, 2, 3, 2, 6, 7)
    write_czi("a.czi", czi_blocks(pixels), NAMES)
    assert_array_equal(czifile.imread("a.czi")[..., 0], pixels)
    source = pack("a.czi", reduce="z=max,t=each")
    assert (source.channel_names, pixel_sizes(source)) == (NAMES, {(0.5, 0.25)})
    assert list(images(source)) == [f"a.czi#s{scene}#t{frame}" for scene in range(2) for frame in range(2)]
    assert_array_equal(list(images(source).values()), pixels.max(axis=2).reshape(4, 2, 6, 7))


@pytest.mark.parametrize("compression", [2, 4, 5, 6])
def test_czi_compressions(compression, noise, only_image):
    pixels = noise(1, 1, 1, 2, 16, 17)
    write_czi("a.czi", czi_blocks(pixels), NAMES, compression)
    assert_array_equal(only_image("a.czi"), pixels[0, 0, 0], strict=True)


def test_a_czi_mosaic_is_stitched_without_its_pyramid_or_label(noise, pack, only_image, images, capsys):
    slide = noise(14, 18, 3, dtype="uint8")
    corners = [(0, 0), (0, 8), (6, 0), (6, 8)]
    tiles = [(slide[y : y + 8, x : x + 10], {"M": m, "Y": y - 50, "X": x + 900}) for m, (y, x) in enumerate(corners)]
    level = slide[::2, ::2], {"Y": -50, "X": 900, "zoom": 2}
    write_czi("label.czi", [(noise(14, 18, 3, dtype="uint8"), {})], ["label"])
    write_czi("a.czi", [*tiles, level], ["Bright"], attachments=[("Label", Path("label.czi").read_bytes())])
    assert_array_equal(only_image("a.czi"), slide.transpose(2, 0, 1), strict=True)
    assert "Left out 1 label" in capsys.readouterr().err
    write_czi("gap.czi", tiles[:3], ["Bright"])
    expected = slide.transpose(2, 0, 1).astype("float32")
    expected[:, 8:, 10:] = np.nan
    assert_array_equal(only_image("gap.czi"), expected, strict=True)


@pytest.mark.parametrize("compressed", [False, True])
def test_nd2_positions_slices_and_frames_are_what_nd2_reads(compressed, noise, pack, images):
    pixels = noise(2, 3, 4, 2, 6, 7)
    write_nd2("a.nd2", pixels, NAMES, compressed=compressed)
    assert_array_equal(nd2.imread("a.nd2"), pixels)
    source = pack("a.nd2", reduce="z=middle,t=max")
    assert (source.channel_names, pixel_sizes(source)) == (NAMES, {(0.325, 0.325)})
    assert_array_equal(list(images(source).values()), pixels[:, :, 2].max(axis=0))


def test_lif_series_and_tiles_are_what_liffile_reads(noise, pack, images):
    stack, tiles = noise(2, 3, 6, 7), noise(2, 3, 2, 8, 9)
    write_lif("a.lif", [(stack, "CZYX", None), (tiles, "MZCYX", None)], NAMES)
    assert_array_equal(liffile.imread("a.lif", image=0), stack)
    assert_array_equal(liffile.imread("a.lif", image=1), tiles)
    source = pack("a.lif", reduce="max")
    assert (source.channel_names, pixel_sizes(source)) == (NAMES, {(0.2, 0.2)})
    for found, expected in zip(images(source).values(), [stack.max(axis=1), *tiles.max(axis=1)], strict=True):
        assert_array_equal(found, expected)


def test_colours_that_are_stored_blue_first_come_red_first(noise, only_image):
    stored = noise(3, 6, 7, dtype="uint8")
    write_nd2("a.nd2", stored[None, None, None], ["Camera"])
    write_lif("a.lif", [(stored.transpose(1, 2, 0), "YXC", None)], ["b", "g", "r"])
    assert_array_equal(only_image("a.nd2"), stored[::-1])
    assert_array_equal(only_image("a.lif"), liffile.imread("a.lif").transpose(2, 0, 1))


def test_mcd_acquisitions_are_what_readimc_reads_up_to_where_they_stopped(noise, pack, images):
    first, last = noise(2, 6, 7), noise(2, 8, 9)
    write_mcd("a.mcd", [(first, None), (first, 0), (last, 5 * 9 + 4)], ["CD3", ""])
    with readimc.MCDFile("a.mcd") as file:
        assert_array_equal(file.read_acquisition(file.slides[0].acquisitions[0]), first)
    source = pack("a.mcd")
    assert (source.channel_names, pixel_sizes(source)) == (["Nd142_CD3", "Nd143"], {(1, 1)})
    assert_array_equal(images(source)["a.mcd#s0"], first)
    assert_array_equal(images(source)["a.mcd#s2"], last[:, :5])


def write_time_lapse(name, pixels, planes=None):
    """(T, Z, 2, H, W), stopped after an even number of planes."""
    if name.endswith(".czi"):
        write_czi(name, czi_blocks(pixels[None])[:planes], NAMES)
    elif name.endswith(".nd2"):
        write_nd2(name, pixels[:, None], NAMES, planes and planes // 2)
    elif name.endswith(".lif"):
        write_lif(name, [(pixels, "TZCYX", planes and planes * pixels[0, 0, 0].nbytes)], NAMES)
    else:
        write_mcd(name, [(pixels.max(axis=(0, 1)), None)], NAMES)


@pytest.mark.parametrize("name", ["a.czi", "a.nd2", "a.lif"])
def test_a_time_lapse_that_was_stopped_gives_its_whole_frames(name, noise, pack, images, capsys):
    pixels = noise(5, 3, 2, 6, 7)
    write_time_lapse(name, pixels, planes=2 * 6 + 4)
    assert_array_equal(list(images(pack(name, reduce="z=max,t=each")).values()), pixels[:2].max(axis=1))
    assert "planes of unfinished frames" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.czi", "a.nd2", "a.lif", "a.mcd"])
def test_windows_match_the_whole_and_a_cut_file_is_refused(name, noise, pack, images, monkeypatch):
    pixels = noise(1, 2, 2, 20, 23)
    write_time_lapse(name, pixels)
    monkeypatch.setattr("icvit.packing.plan.BLOCK_BYTES", 1)
    tiles = list(images(pack(name, reduce="max", tile=12)).values())
    assert_array_equal(tiles, [pixels[0, :, :, y : y + 12, x : x + 12].max(axis=0) for y in (0, 8) for x in (0, 11)])
    content = Path(name).read_bytes()
    for cut in (len(content) // 3, len(content) - 30):
        Path(name).write_bytes(content[:cut])
        with pytest.raises(UserError, match=name):
            pack(name, reduce="max")


@pytest.mark.parametrize(
    ("name", "package"), [("a.czi", "'czifile"), ("a.nd2", "nd2"), ("a.lif", "liffile"), ("a.mcd", "readimc")]
)
def test_a_missing_extra_is_named_with_its_command(name, package, noise, pack, monkeypatch):
    write_time_lapse(name, noise(1, 1, 2, 6, 7))
    monkeypatch.setattr(base, "find_spec", lambda module: None)
    with pytest.raises(UserError, match=f"{name}: .*pip install {package}"):
        pack(name)
