"""What a shard holds beside single planes: members of many small ones, and where each sample lies."""

import io
import json
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import imagecodecs
import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import REAL_DATA, needs_real_data

import icvit
from icvit.commands.inspect_shards import inspect_shards, print_shards
from icvit.data.shards import DamagedSampleError
from icvit.packing.sources import open_sources
from icvit.packing.tar import CHUNK_BYTES, writing_tar


def stored_share(source):
    raw = source.count() * len(source.channel_names) * source.manifest.height[0] * source.manifest.width[0]
    stored = sum(path.stat().st_size for path in Path(source.address).rglob("*") if path.is_file())
    return stored / raw / np.dtype(source.manifest.dtype).itemsize


def version(source):
    return json.loads(Path(source.address, "manifest.json").read_text())["format_version"]


@pytest.mark.parametrize(("channels", "side", "dtype"), [(200, 8, "uint16"), (43, 12, "float32"), (13, 24, "uint16")])
def test_many_small_planes_share_members(channels, side, dtype, save, pack, images):
    import webdataset

    rng, shape = np.random.default_rng(0), (channels, 8 * side, 8 * side)
    scene = save("scene.tif", rng.integers(0, 2**16, shape).astype(dtype))  # as uint16, it does not compress
    source = pack("scene.tif", tile=side)
    assert (version(source), source.count()) == (2, 64)
    assert stored_share(source) < 1.3
    tiles = images(source)
    assert_array_equal(tiles[f"scene.tif#y{side}x0"], scene[:, side : 2 * side, :side], strict=True)
    some = rng.permutation(channels)[:9].tolist()
    for row in source.table().to_pylist():
        assert_array_equal(source.read(row["shard"], row["slot"], some), tiles[row["id"]][some])
    for sample in webdataset.WebDataset([f"{source.address}/train-000000.tar"], shardshuffle=False):
        members = [sample[name] for name in sorted(sample) if name.endswith(".npy.zst")]
        planes = np.concatenate([np.load(io.BytesIO(imagecodecs.zstd_decode(member))) for member in members])
        assert_array_equal(planes, tiles.pop(json.loads(sample["json"])["id"]), strict=True)
    assert not tiles
    statistics = [(channel.mean, channel.std) for channel in source.manifest.channels]
    assert_allclose(statistics, np.stack([scene.mean((1, 2), float), scene.std((1, 2), float)], 1))


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 200, 200), (21, 16, 16)])
def test_the_docs_read_any_tar_with_webdataset(shape, save, noise, pack):
    pixels, names = save("image.tif", noise(*shape)), {}
    pack("image.tif", "data/cells")
    page = (Path(__file__).parents[2] / "docs/formats.md").read_text(encoding="utf-8")
    exec(page.split("```python")[1].partition("```")[0], names)
    assert_array_equal(names["image"], pixels, strict=True)


@pytest.mark.parametrize("shape", [(7, 8, 8), (13, 64, 64)])
def test_few_or_large_planes_stay_version_1(shape, save, noise, pack):
    save("image.tif", noise(*shape))
    source = pack("image.tif")
    assert (version(source), source.manifest.planes_per_member) == (1, 1)


def test_a_set_keeps_its_members_when_it_grows_or_is_replaced(save, noise, pack, images):
    pixels = {"a.tif": save("set/a.tif", noise(20, 16, 16))}
    (cached,) = open_sources(["set"])
    shutil.copytree(cached.address, "single")
    pack("set", "shared")
    pixels["b.tif"] = save("set/b.tif", noise(20, 70, 70))
    for out, expected in (("single", 1), ("shared", 10)):
        grown = pack("set", out, append=True)
        assert grown.manifest.planes_per_member == expected
        np.testing.assert_equal(images(grown), pixels)
    Path("set/b.tif").unlink()
    pack("set", "shared", overwrite=True)
    assert [path.name for path in Path("shared").glob("*.tar")] == ["train-000000.tar"]


def test_damage_to_a_shared_member_is_found(save, noise, pack):
    pixels = save("image.tif", noise(200, 8, 8))
    source = pack("image.tif")
    with Path(source.address, "train-000000.tar").open("r+b") as tar:
        tar.seek(2000)
        tar.write(b"damage")
    with pytest.raises(DamagedSampleError, match="channel 'c7'"):
        source.read(0, 0, [7])
    assert_array_equal(source.read(0, 0, [199]), pixels[199:])


@pytest.mark.slow
@needs_real_data
def test_hyperspectral_crops_take_about_their_raw_size(pack):
    assert stored_share(pack(REAL_DATA / "indian_pines/manifest.csv", crop=8)) < 1.3


def test_each_tile_has_its_own_transform(noise, pack, capsys):
    rasterio = pytest.importorskip("rasterio")
    pixels, place = noise(2, 20, 30), rasterio.Affine(10, 0, 399_960, 0, -20, 5_300_040)
    profile = {"driver": "GTiff", "count": 2, "height": 20, "width": 30, "dtype": "uint16", "crs": "EPSG:32633"}
    with rasterio.open("scene.tif", "w", transform=place, **profile) as file:
        file.write(pixels)
    dataset = icvit.ShardDataset(pack("scene.tif", "out", tile=8))
    with rasterio.open("scene.tif") as file:
        for sample, row in zip(dataset, dataset.rows.to_pylist(), strict=True):
            bounds = rasterio.transform.array_bounds(8, 8, rasterio.Affine(*row["transform"]))
            assert_array_equal(sample["image"], file.read(window=file.window(*bounds)))
            assert (row["pixel_size_y"], row["pixel_size_x"], row["pixel_unit"]) == (20, 10, "m")
    embedded = pq.read_table(icvit.embed(weights="intensity", data="out", out="tiles.parquet")).to_pylist()[1]
    assert [embedded[f"Metadata_{name}"] for name in ("map_x", "map_y", "crs")] == [400_080, 5_299_960, "EPSG:32633"]
    print_shards(report := inspect_shards("out"))
    assert report["sources"][0]["crs"] == [{"name": "EPSG:32633", "samples": 12}]
    assert "Pixel size: 20 x 10 m\nCRS: EPSG:32633\n" in capsys.readouterr().out


def test_pixel_sizes_are_kept_where_stated_and_change_no_fingerprint(save, pack):
    pixels = save("set/a.tif")
    save("set/b.tif")
    plain = pack("set")
    save("set/a.tif", pixels, ome=True, metadata={"PhysicalSizeX": 0.65, "PhysicalSizeY": 0.65})
    sized = pack("set", "out")
    assert (sized.table()["pixel_size_x"].to_pylist(), sized.fingerprint) == ([0.65, None], plain.fingerprint)
    assert inspect_shards("out")["sources"][0]["pixel_sizes"] == [{"y": 0.65, "x": 0.65, "unit": "µm", "samples": 1}]


def test_large_planes_are_plain_zstd_and_the_cache_keeps_the_first_releases_bytes(save, pack):
    plane = save("image.tif", np.random.default_rng(0).poisson(100, (300, 200)).astype(np.uint16))
    np.save(npy := io.BytesIO(), plane)
    members = []
    for source in (pack("image.tif"), *open_sources(["image.tif"])):
        with tarfile.open(Path(source.address, "train-000000.tar")) as tar:
            members.append(tar.extractfile("000000000.c000.npy.zst").read())
        assert imagecodecs.zstd_decode(members[-1]) == npy.getvalue()
    assert members[1] == imagecodecs.zstd_encode(npy.getvalue(), level=1)
    assert len(members[0]) < 1.1 * len(members[1])


@pytest.mark.parametrize("sizes", [[], [CHUNK_BYTES - 512, 0], [700, 2 * CHUNK_BYTES + 1, 3_000_000, 3_000_001]])
def test_a_tar_has_the_bytes_that_tarfile_writes(sizes):
    rng, expected = np.random.default_rng(0), io.BytesIO()
    with writing_tar(Path("out.tar")) as ours, tarfile.open(fileobj=expected, mode="w") as theirs:
        for number, size in enumerate(sizes):
            header, content = tarfile.TarInfo(f"{number}.bin"), rng.bytes(size)
            header.size, header.mode, header.uname, header.gname = size, 0o444, "bigdata", "bigdata"
            assert ours.add(header.name, content) == expected.tell() + 512
            theirs.addfile(header, io.BytesIO(content))
    assert Path("out.tar").read_bytes() == expected.getvalue()


def test_a_failed_write_is_raised_and_leaves_no_tar(monkeypatch):
    monkeypatch.setattr("icvit.packing.tar._ChunkedFile._write_out", mock.Mock(side_effect=OSError("No space left")))
    with pytest.raises(OSError, match="No space"), writing_tar(Path("out.tar")) as tar:
        tar.add("0.bin", bytes(CHUNK_BYTES))
    assert not list(Path().iterdir())
