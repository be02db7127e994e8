"""`icvit predict`: maps and tables."""

import csv
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
from support import BASICS, MODEL, ROOT, commands_in
from support import icvit as run_icvit
from target_support import BANDS, TRAINING, disc, field

import icvit
from icvit.cli import program
from icvit.commands import predict_maps
from icvit.errors import UserError

rasterio = pytest.importorskip("rasterio")
pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

NORTH_UP, TURNED = (10, 0, 5e5, 0, -10, 4e6), (8, 6, 5e5, 6, -8, 4e6)
NO_CODE = "+proj=laea +lat_0=47.3 +lon_0=8.1 +ellps=GRS80 +units=m"


def write_scene(path, image, crs="EPSG:32633", transform=NORTH_UP, names=BANDS, tags=(), **options):
    shape = dict(zip(("count", "height", "width"), image.shape, strict=True))
    with rasterio.open(
        path, "w", **shape, dtype=image.dtype, crs=crs, transform=rasterio.Affine(*transform), **options
    ) as file:
        file.write(image)
        file.descriptions = names
        file.update_tags(**dict(tags))
    return path


@pytest.mark.parametrize(
    ("crs", "transform", "options"),
    [
        ("EPSG:32633", NORTH_UP, {"nodata": 0, "tiled": True, "compress": "lzw"}),
        (NO_CODE, TURNED, {"nodata": 65535}),
        ("EPSG:4326", (1e-4, 0, 8, 0, -1e-4, 47), {"tags": {"AREA_OR_POINT": "Point"}}),
    ],
)
def test_a_map_lies_where_its_scene_does(segmenter, tmp_path, crs, transform, options):
    (image, labels), nodata = field(50, (270, 45)), options.get("nodata")
    if nodata is not None:
        image[:, :40], image[:, 100:110, 20:], image[0, 200] = nodata, nodata, nodata
    scene = write_scene(tmp_path / "scene.tif", image, crs, transform, **options)
    with (
        rasterio.open(icvit.predict(weights=segmenter, data=scene, out=tmp_path / "map.tif")) as ours,
        rasterio.open(scene) as theirs,
    ):
        assert (ours.crs, ours.transform, ours.nodata, ours.shape) == (theirs.crs, theirs.transform, nodata, (270, 45))
        assert ours.block_shapes == [(256, 256)] and ours.compression.name == "deflate"
        found = ours.read(1, masked=True)
    assert np.array_equal(np.ma.getmaskarray(found), (image == nodata).all(axis=0)) and (found == labels).mean() > 0.95
    assert (icvit.load(segmenter).predict(np.ma.array(image, mask=image == nodata)) == found).all()


def test_a_tile_of_a_shard_keeps_its_own_place(segmenter, tmp_path):
    scene = write_scene(tmp_path / "scene.tif", field(51, (32, 64))[0])
    packed = icvit.shards(scene, tmp_path / "shards", tile=32)
    out = icvit.predict(weights=segmenter, data=packed.address, out=tmp_path / "maps")
    assert sorted(path.name for path in out.iterdir()) == ["scene_y0x0.tif", "scene_y0x32.tif"]
    with rasterio.open(out / "scene_y0x32.tif") as tile:
        assert tile.crs == "EPSG:32633" and tile.transform[:6] == (10, 0, 5e5 + 320, 0, -10, 4e6)


def test_a_micrograph_gives_an_ome_tiff_for_each_frame_with_its_pixel_size(segmenter, tmp_path):
    frames, labels = map(np.stack, zip(*(field(seed, (20, 9)) for seed in (1, 2)), strict=True))
    about = {"axes": "TCYX", "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5, "Channel": {"Name": BANDS[::-1]}}
    tifffile.imwrite(tmp_path / "movie.ome.tif", frames[:, ::-1], metadata=about, photometric="minisblack")
    out = icvit.predict(weights=segmenter, data=tmp_path / "movie.ome.tif", out=tmp_path / "maps", reduce="each")
    for number, truth in enumerate(labels):
        with tifffile.TiffFile(out / f"movie_t{number}.ome.tif") as file:
            pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
            assert (pixels["PhysicalSizeX"], pixels["PhysicalSizeY"]) == (0.25, 0.5)
            assert (file.asarray() == truth).mean() > 0.9


def test_an_interrupted_job_leaves_no_map_that_looks_whole_and_goes_on(segmenter, tmp_path, monkeypatch):
    (tmp_path / "scenes").mkdir()
    for number in range(2):
        write_scene(tmp_path / f"scenes/{number}.tif", field(number, (300, 16))[0])
    arguments, whole = (
        {"weights": segmenter, "data": tmp_path / "scenes", "out": tmp_path / "maps"},
        predict_maps.label_strips,
    )

    def interrupted(*given):
        rows = 0
        for scene, labels in whole(*given):
            if (rows := rows + len(labels)) > 580:  # the second map has a row of tiles by then
                raise KeyboardInterrupt
            yield scene, labels

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(predict_maps, "label_strips", interrupted)
        icvit.predict(**arguments)
    (first,) = (tmp_path / "maps").iterdir()
    written = first.stat().st_mtime_ns
    icvit.predict(**arguments)
    assert first.stat().st_mtime_ns == written and tifffile.imread(tmp_path / "maps/1.tif").shape == (300, 16)
    with pytest.raises(UserError, match="--overwrite"):
        icvit.predict("overlap=0.5", **arguments)
    icvit.predict("overlap=0.5", **arguments, overwrite=True)
    assert first.stat().st_mtime_ns != written


def test_mistakes_are_named_before_anything_is_written(segmenter, regressor, pretrained, areas, tmp_path):
    image = field(0, (20, 20))[0]
    scene, unnamed = write_scene(tmp_path / "a.tif", image), write_scene(tmp_path / "b.tif", image, names=[None] * 3)
    rescaled, before = write_scene(tmp_path / "c.tif", (image / 1e4).astype(np.float32)), scene.read_bytes()
    for message, changes in {
        "icvit did not write it": {"out": scene, "overwrite": True},
        "not finetuned on the channel c0": {"data": unnamed},
        "other units": {"data": rescaled},
        "must end in .tif": {"out": tmp_path / "out.csv"},
        "would later pass for images": {"data": tmp_path, "out": tmp_path / "maps"},
        "or be a folder": {"out": tmp_path / "map.gpkg"},
        "is not finetuned": {"weights": pretrained},
        "must end in .parquet or .csv": {"weights": regressor, "data": areas.address},
    }.items():
        with pytest.raises(UserError, match=message):
            icvit.predict(**{"weights": segmenter, "data": scene, "out": tmp_path / "map.tif"} | changes)
    assert len(list(tmp_path.iterdir())) == 3 and scene.read_bytes() == before
    named = icvit.predict(weights=segmenter, data=unnamed, out=tmp_path / "map.tif", channels=BANDS)
    assert np.array_equal(tifffile.imread(named), icvit.load(segmenter).predict(image))


def test_each_file_of_a_folder_must_be_in_the_trained_units(segmenter, tmp_path, monkeypatch):
    monkeypatch.setattr("icvit.inference.scenes.MOST_BLOCK_ROWS", 16)
    (tmp_path / "scenes").mkdir()
    image = field(0, (80, 20))[0].astype(np.float32)
    image[:, :40] = np.nan  # the first rows say nothing
    write_scene(tmp_path / "scenes/a.tif", image)
    write_scene(tmp_path / "scenes/b.tif", image / 1e4)
    with pytest.raises(UserError, match=r"b\.tif: .* other units"):
        icvit.predict(weights=segmenter, data=tmp_path / "scenes", out=tmp_path / "maps")
    assert not (tmp_path / "maps/b.tif").exists()


def test_names_in_another_case_do_not_swap_bands(segmenter, tmp_path):
    scene = write_scene(tmp_path / "a.tif", field(0, (20, 20))[0][::-1], names=["SWIR", "NIR", "Red"])
    with pytest.raises(UserError, match="the name of another"):
        icvit.predict(weights=segmenter, data=scene, out=tmp_path / "map.tif", channels=BANDS)
    icvit.predict(weights=segmenter, data=scene, out=tmp_path / "map.tif", channels=BANDS[::-1])


def test_a_file_for_each_band_may_hold_coarser_pixels(segmenter, tmp_path):
    (tmp_path / "scene").mkdir()
    image, labels = field(0, (40, 40))
    for name, band in (("B04", image[0]), ("B08", image[1]), ("B11", image[2, ::2, ::2])):
        tifffile.imwrite(tmp_path / f"scene/T33UUP_{name}.tif", band)
    out = tmp_path / "map.tif"
    icvit.predict(weights=segmenter, data=tmp_path / "scene", out=out, pattern="band", channels=BANDS)
    assert (tifffile.imread(out) == labels).mean() > 0.8


def test_the_remedy_for_an_undeclared_fill_can_be_followed(segmenter, tmp_path):
    image = field(0, (100, 100))[0]
    image[:, 40:] = 0
    scene, out = write_scene(tmp_path / "a.tif", image), tmp_path / "map.tif"
    with pytest.raises(UserError, match="--as-stored"):
        icvit.predict(weights=segmenter, data=scene, out=out)
    words = ["predict", "--weights", str(segmenter), "--data", str(scene), "--out", str(out), "--as-stored"]
    program.main(words, standalone_mode=False)
    assert tifffile.imread(out).all()


def test_a_table_from_files_is_read_as_shards_would_read_them(regressor, tmp_path):
    rng = np.random.default_rng(1)
    images, truth = zip(*(disc(radius, 32, rng) for radius in np.linspace(5, 14, 12)), strict=True)
    for number, image in enumerate(images):
        np.save(tmp_path / f"{number}.npy", image.transpose(1, 2, 0))
    listing = tmp_path / "list.csv"
    listing.write_text("\n".join(["path,label", *(f"{n}.npy,{area}.5" for n, area in enumerate(truth))]))
    arguments = {"weights": regressor, "data": listing, "axes": "YXC"}
    for names in ("ab", "ba"):  # the cache tells them apart
        out = icvit.predict("precision=fp32", **arguments, out=tmp_path / f"{names}.parquet", channels=list(names))
        expected, table = icvit.load(regressor, "precision=fp32", channels=list(names)), pq.read_table(out)
        np.testing.assert_allclose(table["prediction_area"], expected.predict(images), atol=0.01)
    assert table["label"][0].as_py() == f"{truth[0]}.5"


@pytest.mark.slow
def test_memory_does_not_grow_with_a_scenes_height(segmenter, tmp_path, monkeypatch):
    monkeypatch.setattr("icvit.inference.scenes.MOST_BLOCK_ROWS", 64)
    peaks = []
    for height in (16, 512, 2048):  # the first only imports
        scene = write_scene(tmp_path / f"{height}.tif", np.tile(field(0, (16, 64))[0], (1, height // 16, 2)))
        tracemalloc.start()
        icvit.predict("overlap=0", weights=segmenter, data=scene, out=tmp_path / f"map{height}.tif")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 128 * 1536  # less than the added rows of the map alone


def test_a_table_has_the_users_columns_and_the_probabilities(sources, tmp_path):
    cells = sources[0]
    run = icvit.finetune(*MODEL, *BASICS, data=cells.address, out=tmp_path / "run")
    table = pq.read_table(icvit.predict("precision=fp32", weights=run, data=cells.address, out=tmp_path / "a.parquet"))
    assert " ".join(table.column_names) == "id label split group well prediction probability_flat probability_striped"
    assert table["well"].to_pylist() == [f"{number:03d}" for number in range(40)]
    model, images = (
        icvit.load(run, "precision=fp32"),
        [cells.read(r["shard"], r["slot"], range(3)) for r in cells.table().to_pylist()],
    )
    np.testing.assert_allclose(table["probability_flat"], model.logits(images).softmax(dim=1)[:, 0], atol=1e-5)
    assert table["prediction"].to_pylist() == model.predict(images).tolist()
    with pytest.raises(UserError, match="holds other predictions"):
        icvit.embed("precision=fp32", weights=run, data=cells.address, out=tmp_path / "a.parquet")


def test_a_csv_keeps_numbers_as_numbers_and_text_as_text(regressor, areas, tmp_path):
    arguments = {"weights": regressor, "data": areas.address, "out": tmp_path / "areas.csv"}
    rows = list(csv.DictReader(icvit.predict(**arguments).read_text().splitlines()))
    assert np.median([abs(float(row["prediction_area"]) - float(row["area"])) for row in rows]) < 40
    assert (rows[0]["longitude"], rows[0]["note"]) == ("-3.5", "'=1+1") and len(list(tmp_path.iterdir())) == 1
    with pytest.raises(UserError, match="--overwrite"):
        icvit.predict(**arguments)
    icvit.predict(**arguments, overwrite=True)
    arguments["out"].write_text("id,prediction\n1,2")
    with pytest.raises(UserError, match="icvit did not write it"):
        icvit.predict(**arguments, overwrite=True)


@pytest.mark.slow
def test_launched_processes_share_the_images(segmenter, fields, tmp_path):
    words = "predict", "--weights", segmenter, "--data", fields.address, "--out", "maps"
    run_icvit("launch", ROOT / "launch/local.yaml", "--site", "tasks_per_node=2", *words, cwd=tmp_path)
    alone = icvit.predict(weights=segmenter, data=fields.address, out=tmp_path / "alone")
    assert len(list(alone.iterdir())) == 15
    for path in alone.iterdir():
        assert (tifffile.imread(path) == tifffile.imread(tmp_path / "maps" / path.name)).mean() > 0.99


@pytest.mark.slow
def test_the_manuals_page_leads_from_a_scene_to_a_map(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, (image, labels) = (ROOT / "docs/maps.md").read_text(), field(0, (300, 520))
    write_scene("scene.tif", image, nodata=0)
    write_scene("labels.tif", np.where(np.arange(520) % 50 < 10, labels, 0)[None], names=[None])
    (tmp_path / "scenes.csv").write_text(page.split("```csv\n")[1].split("```")[0])
    for words in commands_in(page.split("```sh\n")[1].split("```")[0]):
        program.main([*words, *([*TRAINING, "steps=40"] if words[0] == "finetune" else [])], standalone_mode=False)
    write_scene("coarse.tif", image[:, :20, :20], transform=(30, 0, 5e5, 0, -30, 4e6))
    with pytest.raises(UserError, match="pixels of 30 m, and the model was trained on 10 m"):
        icvit.predict(weights="runs/crops", data="coarse.tif", out="coarse-map.tif")
    for name, degrees in (("alike", 9e-5), ("wide", 3e-4)):
        write_scene(f"{name}.tif", image[:, :20, :20], "EPSG:4326", (degrees, 0, 8, 0, -degrees, 47))
    assert icvit.predict(weights="runs/crops", data="alike.tif", out="alike-map.tif").exists()
    with pytest.raises(UserError, match=r"pixels of 0\.0003 degree, and the model was trained on 10 m"):
        icvit.predict(weights="runs/crops", data="wide.tif", out="wide-map.tif")
    assert icvit.predict("any_pixel_size=true", weights="runs/crops", data="coarse.tif", out="coarse-map.tif").exists()
    assert (tifffile.imread("map.tif") == labels).mean() > 0.9 and 'alt="Truth"' in (
        tmp_path / "report.html"
    ).read_text()
