"""Maps of 13-band scenes: speed beside a plain window loop, and the memory that a whole Sentinel-2 scene takes."""

import imagecodecs
import numpy as np
import tifffile

from bench.harness import ICVIT, ON_GPU, REHEARSING, Contender, Result, race, script
from bench.inputs import camera_like
from icvit.commands.shards import shards
from icvit.commands.train import finetune
from icvit.exporting.rasters import geo_tags_for
from icvit.packing.placement import Placement

BANDS, CLASSES, TILE = 13, 10, 512
SIDES = (64, 160) if REHEARSING else (512, 4096) if ON_GPU else (64, 1024)
SCENE_SIDE = 600 if REHEARSING else 10_980
VERY_SMALL = "model={width: 32, depth: 1, heads: 1, patch_size: 16, image_size: 128}"
PLACE = Placement(crs="EPSG:32633", transform=(10, 0, 5e5, 0, -10, 4e6))


def write_scene(path, side):
    """A tiled, compressed GeoTIFF. All its tiles are the same, so it is quick to write."""
    tile = imagecodecs.zlib_encode(np.moveaxis(camera_like((BANDS, TILE, TILE), 0), 0, -1).tobytes(), level=1)
    tiles = (tile for _ in range((-(-side // TILE)) ** 2))
    layout = {"photometric": "minisblack", "planarconfig": "contig", "tile": (TILE, TILE), "compression": "zlib"}
    tags = [*geo_tags_for(PLACE), (42113, "s", 0, "0", True)]
    tifffile.imwrite(path, tiles, shape=(side, side, BANDS), dtype="uint16", bigtiff=True, extratags=tags, **layout)
    return path


def untrained_segmenter(folder, *settings):
    write_scene(folder / "train.tif", 128)
    tifffile.imwrite(folder / "labels.tif", np.random.default_rng(0).integers(CLASSES, size=(128, 128), dtype=np.uint8))
    (folder / "list.csv").write_text("path,mask\ntrain.tif,labels.tif")
    data = shards(folder / "list.csv", folder / "shards", target="mask", classes=True).address
    return finetune(*settings, "steps=0", "keep=last", "eval_every=0", data=data, out=folder / "run")


def _predict(weights, scene):
    return [*ICVIT, "predict", "--weights", weights, "--data", scene, "--out", scene.with_suffix(".map.tif")]


def maps(folder):
    """Each contender maps a small and a large scene. The difference gives its steady speed."""
    run = untrained_segmenter(folder, "dcvit", *([] if ON_GPU and not REHEARSING else ["tiny"]))
    scenes = [write_scene(folder / f"{side}.tif", side) for side in SIDES]
    pairs = {
        "window loop": [
            Contender(script("window_loop", run, scene, scene.with_suffix(".loop.tif"))) for scene in scenes
        ],
        "icvit predict": [Contender(_predict(run, scene)) for scene in scenes],
    }
    for size in range(len(SIDES)):
        race([pair[size] for pair in pairs.values()])
    rows = {}
    for name, (small, large) in pairs.items():
        rate = (SIDES[1] ** 2 - SIDES[0] ** 2) / (large.seconds - small.seconds)
        rows[name] = {"pixels_per_s": rate, "start_seconds": small.seconds, "peak_gb": large.peak_gb}
        rows[name]["speed_ratio"] = rate / rows["window loop"]["pixels_per_s"]
    return Result(f"A map of {SIDES[1]:,} x {SIDES[1]:,} x {BANDS} by a DC-ViT, with windows that overlap by 1/4", rows)


def scene(folder):
    contender = Contender(
        _predict(untrained_segmenter(folder, VERY_SMALL), write_scene(folder / "scene.tif", SCENE_SIDE))
    )
    race([contender])
    figures = {"pixels_per_s": SCENE_SIDE**2 / contender.seconds, "seconds": contender.seconds}
    return Result(
        f"A map of {SCENE_SIDE:,} x {SCENE_SIDE:,} x {BANDS} with {CLASSES} classes, by a very small model",
        {"icvit predict": figures | {"peak_gb": contender.peak_gb}},
        "under 2 GB",
    )


BENCHMARKS = {"map": maps, "scene": scene}
