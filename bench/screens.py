"""From a plate to profiles: packing objects, `icvit profile` beside pycytominer, and the explorer."""

import shutil
import statistics
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tifffile

from bench import inputs
from bench.harness import ICVIT, Contender, Result, race, script
from icvit.commands.shards import shards

WELLS, CONTROLS, PART = 384, 32, 4096  # a plate's; the rows in a part of a table from `icvit embed`
SCORED = ["--by", "plate,well", "--control", "treatment=DMSO"]


def write_cells(path, count, width, plates, ids=None):
    """Wells of uneven size, whose treatments lie in clusters."""
    rng = np.random.default_rng(0)
    wells = np.sort(rng.integers(plates * WELLS, size=count))
    treatments = np.concatenate([rng.permutation(WELLS) for _ in range(plates)])[wells]
    noise, effects = rng.standard_normal((width, PART), np.float32), rng.standard_normal((width, 12), np.float32)
    effects[:, 0] = 0
    clusters = np.where(treatments < CONTROLS, 0, treatments % 12)
    about = {
        "Metadata_id": [f"{well}.tif#y{n}x0" for n, well in enumerate(wells)] if ids is None else ids,
        "Metadata_plate": [f"P{well // WELLS}" for well in wells],
        "Metadata_well": [f"{chr(65 + well % WELLS // 24)}{well % 24 + 1:02d}" for well in wells],
        "Metadata_treatment": ["DMSO" if number < CONTROLS else f"drug {number}" for number in treatments],
    }
    about, names = pa.table(about), [f"feature_{n}" for n in range(width)]
    schema = pa.schema([*about.schema, *((name, pa.float32()) for name in names)])
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, count, PART):
            own = clusters[start : start + PART]
            values = noise[rng.permutation(width), : len(own)] + effects[:, own] / 2
            writer.write_table(pa.table([*about.slice(start, PART).columns, *values], schema=schema))
    return path


def profiles(scratch, count=1_000_000, plates=8):
    cells = write_cells(scratch / "cells.parquet", count, 2000, plates)
    ours, theirs = scratch / "ours.parquet", scratch / "theirs.parquet"
    command = [*ICVIT, "profile", cells, *SCORED, "--out"]
    contenders = {
        "pycytominer": Contender(script("pycytominer_profile", cells, theirs)),
        "icvit profile --no-whiten": Contender([*command, ours, "--no-whiten"]),
        "icvit profile --match": Contender([*command, scratch / "scored.parquet", "--match", "treatment"]),
    }
    race(contenders.values())
    peer = contenders["pycytominer"]
    rows = {
        name: {"seconds": each.seconds, "speed_ratio": peer.seconds / each.seconds}
        | {"peak_gb": each.peak_gb, "memory_ratio": each.peak_gb / peer.peak_gb}
        for name, each in contenders.items()
    }
    a, b = (pq.read_table(file, columns=[f"feature_{n}" for n in range(2000)]) for file in (ours, theirs))
    rows["icvit profile --no-whiten"]["largest_difference"] = float(np.abs(np.subtract(a.columns, b.columns)).max())
    return Result(f"{count:,} cells of 2,000 features to wells", rows, "2 times pycytominer, in under 2 GB")


def objects(scratch, fields=200, side=1080):
    y, x = np.ogrid[:side, :side]
    mask = np.where((y % 90 - 45) ** 2 + (x % 90 - 45) ** 2 < 900, y // 90 * 12 + x // 90 + 1, 0)
    tifffile.imwrite(scratch / "mask.tif", mask.astype(np.uint16))

    def write(path, image):
        tifffile.imwrite(path, image, photometric="minisblack", metadata={"axes": "CYX"})

    paths = inputs.write_images(scratch / "images", fields, (5, side, side), ".tif", write)
    (table := scratch / "fields.csv").write_text("path,mask\n" + "".join(f"{path},mask.tif\n" for path in paths))
    command = [*ICVIT, "shards", table, "--objects", "mask", "--crop", "96", "--workers", "1", "--out"]
    contenders = {
        "icvit shards --objects": Contender([*command, scratch / "plain"]),
        "with --blank neighbours": Contender([*command, scratch / "blanked", "--blank", "neighbours"]),
    }
    race(contenders.values())
    cells = fields * int(mask.max())
    rows = {name: {"cells_per_s": cells / each.seconds, "peak_gb": each.peak_gb} for name, each in contenders.items()}
    return Result(f"{cells:,} cells of 5 x 96 x 96 from fields of {side} x {side}, in one process", rows)


def explorer(scratch, count=100_000):
    inputs.write_images(scratch / "images", 256, (5, 64, 64))
    source = shards(scratch / "images", scratch / "shards", axes="CYX")
    ids = source.table()["id"].take(np.arange(count) % source.count())
    cells, page = write_cells(scratch / "cells.parquet", count, 384, 4, ids), scratch / "cells.html"
    race([writing := Contender([*ICVIT, "report", cells, "--data", source.address, "--out", page])])
    row = {"seconds": writing.seconds, "peak_gb": writing.peak_gb, "page_mb": page.stat().st_size / 1e6}
    return Result(f"The explorer of {count:,} cells with 384 features", {"icvit report": row | in_chromium(page)})


def in_chromium(file):
    """Seconds until the page has answered."""
    if not (program := shutil.which("chromium")):
        return {}
    from playwright.sync_api import sync_playwright

    def seconds(action):
        started = time.perf_counter()
        action()
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return time.perf_counter() - started

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page()
        load = seconds(lambda: (page.goto(file.as_uri()), page.wait_for_selector("body[data-ready]")))
        colours = [seconds(lambda n=n: page.select_option("#colour", index=n)) for n in (1, 2, 3)]
        spots = [(450 + 30 * n, 250 + 20 * n) for n in range(9)]
        hovers = [seconds(lambda spot=spot: page.mouse.move(*spot)) for spot in spots]
        clicks = [seconds(lambda spot=spot: page.mouse.click(*spot)) for spot in spots]
        page.mouse.down()
        drags = [seconds(lambda spot=spot: page.mouse.move(*spot)) for spot in spots]
    each = {"colour": colours, "hover": hovers, "click": clicks, "drag": drags}
    return {"load": load} | {name: statistics.median(times) for name, times in each.items()}


BENCHMARKS = {"profiles": profiles, "packing-objects": objects, "explorer": explorer}
