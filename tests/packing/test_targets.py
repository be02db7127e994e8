import csv
import json
import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image
from support import REAL_DATA, needs_real_data

from icvit.commands.inspect_shards import inspect_shards, print_shards
from icvit.errors import UserError
from icvit.packing.sources import open_sources

RNG = np.random.default_rng(0)


def write_table(name="set.csv", **columns):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return name


@pytest.fixture
def with_cells(save):
    """A table of small images, with the given columns."""

    def with_cells(**columns):
        paths = [f"{number}.tif" for number in range(len(next(iter(columns.values()))))]
        for path in paths:
            if not Path(path).exists():
                save(path)
        return write_table(path=paths, **columns)

    return with_cells


@pytest.fixture
def with_rasters(save, noise):
    def with_rasters(*rasters, **options):
        for number, raster in enumerate(rasters):
            save(f"{number}.tif", noise(2, *raster.shape))
            save(f"masks/{number}.tif", raster, **options)
        names = [f"{number}.tif" for number in range(len(rasters))]
        return write_table(path=names, mask=[f"masks/{name}" for name in names])

    return with_rasters


def targets(source):
    """Label rasters by id, in the files' values."""
    values = np.array([*source.manifest.target.values, -1])
    return {row["id"]: values[source.read_target(row["shard"], row["slot"])] for row in source.table().to_pylist()}


def squares(ids):
    """An instance mask."""
    mask = np.zeros((40, 40), np.uint32)
    for place, id in enumerate(ids):
        mask[place // 8 * 5 :, place % 8 * 5 :][:3, :3] = id
    return mask


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1.5", "", "-2e3", "NA", "007"], [1.5, None, -2000, None, 7]),
        (["1,5", "1,250", "\u22123"], [1.5, 1.25, -3]),
        (["1,250.5", "1,250", "3"], [1250.5, 1250, 3]),
        (["1.250,5", "1\u202f250", "-9999"], [1250.5, 1250, None]),
        (["1.250", "3"], [1.25, 3]),
    ],
)
def test_numbers_as_people_write_them(cells, numbers, with_cells, pack):
    source = pack(with_cells(Area=cells), target="area", ignore=-9999)
    assert (source.manifest.target.kind, source.table()["target"].to_pylist()) == ("number", numbers)
    assert source.table("val")["target"].type == "double"


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["1,250", "3"], {}, "decimals or thousands"),
        (["1.5", "2.5", "2,5"], {}, "'2,5' is not a number"),
        (["1", "12 px"], {}, "'12 px' is not a number"),
        (["1", "1e999"], {}, "'1e999' is not a number"),
        (["cat", "dog"], {}, "neither a number nor a file"),
        (["", ""], {}, "is empty"),
        (["1", "2"], {"target": "aera"}, "Did you mean area"),
        (["1", "2"], {"binary": True}, "--binary is for label rasters"),
        (["1", "2"], {"target": None, "ignore": 0}, "with --target"),
    ],
)
def test_unclear_targets_are_refused(cells, options, message, with_cells, pack):
    with pytest.raises(UserError, match=message):
        pack(with_cells(area=cells), **{"target": "area"} | options)


@pytest.mark.parametrize("cells", [RNG.normal(size=12).round(3), RNG.integers(200, 400, 40)])
def test_measurements_are_not_made_into_classes(cells, with_cells, pack):
    table = with_cells(label=cells)
    for attempt in (pack, open_sources):
        with pytest.raises(UserError, match=r"--target label.*--classes"):
            attempt(table)
    rows = pack(table, target="label", split="50,25,25").table()
    assert (rows["target"].to_pylist(), rows["label"].null_count) == (cells.tolist(), len(cells))
    assert set(rows["split"].to_pylist()) == {"train", "val", "test"}
    assert pack(table, classes=True).table()["label"].to_pylist() == list(map(str, cells))


@pytest.mark.parametrize("cells", [range(30), [0.1, 0.3, 1, 3, 10] * 3, [7157 + 13 * n for n in range(22)] * 2])
def test_numbered_classes_and_doses_stay_classes(cells, with_cells, pack):
    assert pack(with_cells(label=cells)).table()["label"].null_count == 0


def test_rasters_are_tiled_and_cropped_with_their_images(save, pack, images):
    raster = RNG.choice(np.array([0, 3, 700, 65535], np.uint16), (13, 17))
    save("image.tif", np.stack([raster, raster // 2]))
    save("masks/image.tif", raster)
    tiles = write_table("tiles.csv", path=["image.tif"], mask=["masks\\image.tif"])
    crops = write_table("crops.csv", path=["image.tif"] * 2, mask=["masks/image.tif"] * 2, x=[3, 12], y=[9, 4])
    for table, options, count in ((tiles, {"tile": 5}, 12), (crops, {"crop": 6}, 2)):
        source = pack(table, target="mask", ignore=3, **options)
        assert (source.manifest.target.values, source.manifest.target.ignore) == ([0, 700, 65535], 3)
        assert (source.count(), source.read_target(0, 0).dtype) == (count, np.int64)
        for labels, image in zip(targets(source).values(), images(source).values(), strict=True):
            assert_array_equal(labels, np.where(image[0] == 3, -1, image[0].astype(int)))


def test_a_stack_has_one_raster_or_one_for_each_plane(save, noise, pack):
    save("image.tif", noise(3, 2, 6, 7), "TCYX")
    stack, flat = save("stack.tif", noise(3, 6, 7) % 3, "TYX"), save("flat.tif", noise(6, 7) % 3)
    table = write_table(path=["image.tif"], stack=["stack.tif"], flat=["flat.tif"])
    assert_array_equal(list(targets(pack(table, target="stack", reduce="each")).values()), stack)
    assert_array_equal(list(targets(pack(table, target="flat", reduce="each")).values()), [flat] * 3)
    with pytest.raises(UserError, match="--reduce each"):
        pack(table, target="stack", reduce="max")


def test_rasters_as_people_save_them(save, noise, pack):
    raster = np.zeros((64, 64), np.uint8)
    raster[20:40, 10:50] = RNG.integers(0, 2, (20, 40))
    palette = Image.fromarray(raster, "P")
    palette.putpalette([9, 9, 9, 200, 0, 0])
    palette.save("palette.png")
    palette.save("palette.tif")
    Image.fromarray(raster).convert("RGBA").save("grey.png")
    Image.fromarray(raster > 0).save("bits.png")
    Image.fromarray(raster > 0).save("bits.tif")
    save("float.tif", raster.astype(np.float32))
    np.save("array.npy", raster.astype(np.int64))
    names = ["palette.png", "palette.tif", "grey.png", "bits.png", "bits.tif", "float.tif", "array.npy", ""]
    for number in range(len(names)):
        save(f"{number}.tif", noise(2, 64, 64))
    source = pack(write_table(path=[f"{number}.tif" for number in range(len(names))], label=names), target="label")
    assert_array_equal(list(targets(source).values()), [*[raster] * 7, np.full((64, 64), -1)])
    assert source.table()["labelled_pixels"].to_pylist() == [*[64 * 64] * 7, 0]


def test_a_rasters_nodata_is_unlabelled_unless_it_is_the_background(with_rasters, pack):
    raster = RNG.integers(0, 2, (6, 7), np.uint8)
    table = with_rasters(raster, extratags=[(42113, "s", 0, "0")])
    with pytest.raises(UserError, match=r"only 1.*--binary"):
        pack(table, target="mask")
    assert_array_equal(targets(pack(table, target="mask", binary=True))["0.tif"], raster)


@pytest.mark.parametrize(
    "rasters",
    [
        [range(1, 31)],
        [range(1, 4), range(1, 6), range(1, 3)],
        [range(70_000, 70_060, 3)],
        [range(start, start + 9) for start in range(1, 50, 10)],
    ],
)
def test_instance_ids_are_refused_or_made_binary(rasters, with_rasters, pack):
    table = with_rasters(*map(squares, rasters))
    with pytest.raises(UserError, match=r"masks/\d\.tif.*instance ids.*--binary"):
        pack(table, target="mask")
    assert_array_equal(targets(pack(table, target="mask", binary=True))["0.tif"], squares(rasters[0]) > 0)
    assert_array_equal(targets(pack(table, target="mask", classes=True))["0.tif"], squares(rasters[0]))


@pytest.mark.parametrize(
    ("raster", "message"),
    [
        (np.ones((3, 7), np.uint8), "3 x 7 pixels and .*0.tif has 6 x 7.*never interpolated"),
        (np.full((6, 7), 0.5, np.float32), "fractions"),
        (np.full((6, 7), -1, np.int8), "holds -1.*--ignore"),
        (RNG.integers(0, 2, (3, 6, 7), np.uint8), "not a colour"),
        (None, "no such file"),
    ],
)
def test_a_bad_raster_is_named_and_can_be_skipped(raster, message, with_rasters, save, pack):
    table = with_rasters(*RNG.integers(0, 3, (2, 6, 7), np.uint8))
    Path("masks/0.tif").unlink() if raster is None else save("masks/0.tif", raster)
    with pytest.raises(UserError, match=f"masks/0.tif: .*{message}"):
        pack(table, target="mask")
    assert list(targets(pack(table, target="mask", skip_bad=True))) == ["1.tif"]


def test_a_raster_of_another_place_is_refused(save, noise, pack):
    def at(east):
        return [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, east, 5e6, 0))]

    save("image.tif", extratags=at(5e5))
    save("here.tif", noise(6, 7) % 2, extratags=at(5e5 + 0.01))
    save("there.tif", noise(6, 7) % 2, extratags=at(5e5 + 70))
    table = write_table(path=["image.tif"], here=["here.tif"], there=["there.tif"])
    assert pack(table, target="here").count() == 1
    with pytest.raises(UserError, match="elsewhere on the ground"):
        pack(table, target="there")


def test_targets_enter_the_fingerprint_and_the_version(with_rasters, with_cells, save, pack):
    raster = RNG.integers(0, 3, (6, 7), np.uint8)
    table = with_rasters(raster)
    sources = [pack(table), pack(table, "out", target="mask"), pack(table, target="mask", ignore=0)]
    save("masks/0.tif", raster[::-1])
    os.utime("masks/0.tif", (1, 1))
    with pytest.raises(UserError, match="have changed"):
        pack(table, "out", target="mask")
    sources += [pack(table, target="mask"), *(pack(with_cells(a=[1], b=[2]), target=name) for name in "ab")]
    assert len({source.fingerprint for source in sources}) == 6
    versions = [json.loads(Path(source.address, "manifest.json").read_text())["format_version"] for source in sources]
    assert versions == [1, 2, 2, 2, 2, 2]


def test_append_adds_classes_and_inspect_counts_them(with_rasters, save, pack, capsys):
    first, second = RNG.choice([0, 9], (6, 7)), RNG.choice([4, 9], (6, 7))
    pack(with_rasters(first), "out", target="mask")
    save("new.tif"), save("masks/new.tif", second)
    source = pack(write_table(path=["new.tif"], mask=["masks/new.tif"]), "out", target="mask", append=True)
    assert_array_equal(list(targets(source).values()), [first, second])
    report = inspect_shards("out", checksums=True)
    values, pixels = np.unique([first, second], return_counts=True)
    assert [report["sources"][0]["target"][key] for key in ("values", "pixels")] == [list(values), list(pixels)]
    print_shards(report)
    assert "class in mask" in capsys.readouterr().out


@pytest.mark.slow
@needs_real_data
def test_real_classes_pass_and_real_instances_do_not(pack):
    pines = pack(REAL_DATA / "indian_pines/fields.csv", target="mask", ignore=0)
    masks = [tifffile.imread(REAL_DATA / "indian_pines" / path) for path in pines.table()["meta.mask"].to_pylist()]
    assert pines.manifest.target.values == np.unique(masks)[1:].tolist()
    with pytest.raises(UserError, match="instance ids"):
        pack(REAL_DATA / "kromp_nuclei/manifest.csv", target="mask")
    assert pack(REAL_DATA / "kromp_nuclei/manifest.csv", target="mask", binary=True).manifest.target.values == [0, 1]
