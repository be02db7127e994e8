"""How fast each vendor's format is read, beside its library's plain read."""

import time
from pathlib import Path

import numpy as np

from bench import vendor_files
from bench.harness import Result
from bench.inputs import camera_like
from icvit.packing.options import Options
from icvit.packing.origins import File
from icvit.packing.reader import Window, open_images

NAMES, SLICES, SIDE, TILE, ROUNDS = ["DAPI", "GFP", "RFP", "Cy5"], 4, 2048, 256, 5
EACH = Options(reduce={"Z": "each"})


def plain_czi(path):
    import czifile

    return czifile.imread(path, max_workers=1)


def plain_nd2(path):
    import nd2

    return nd2.imread(path)


def plain_lif(path):
    import liffile

    return liffile.imread(path)


def plain_mcd(path):
    import readimc

    with readimc.MCDFile(path) as file:
        return file.read_acquisition(file.slides[0].acquisitions[0])


def whole(path):
    with open_images([File(str(path))], EACH) as (image,):
        header = image.header
        for z in range(dict(header.planes).get("Z", 1)):
            np.ascontiguousarray(image.read({"Z": z}, Window(0, 0, header.height, header.width)))


def one_tile(path):
    with open_images([File(str(path))], EACH) as (image,):
        np.ascontiguousarray(image.read({"Z": 0}, Window(TILE, TILE, TILE, TILE)))


def seconds(read, path):
    path.touch()  # so that icvit parses its index again, as the library does
    start = time.perf_counter()
    read(path)
    return time.perf_counter() - start


def vendor_formats(scratch: Path) -> Result:
    stack = np.broadcast_to(camera_like((SIDE, SIDE), 0), (SLICES, len(NAMES), SIDE, SIDE))
    blocks = [(stack[z, c], {"Z": z, "C": c}) for z, c in np.ndindex(stack.shape[:2])]
    markers = np.tile(stack[0, :, :1000, :1000], (8, 1, 1))
    vendor_files.write_czi(scratch / "a.czi", blocks, NAMES)
    vendor_files.write_nd2(scratch / "a.nd2", stack[None, None], NAMES)
    vendor_files.write_lif(scratch / "a.lif", [(stack, "ZCYX", None)], NAMES)
    vendor_files.write_mcd(scratch / "a.mcd", [(markers, None)], [f"CD{number}" for number in range(len(markers))])
    rows = {}
    for suffix, plain in {"czi": plain_czi, "nd2": plain_nd2, "lif": plain_lif, "mcd": plain_mcd}.items():
        rounds = [[seconds(read, scratch / f"a.{suffix}") for read in (plain, whole, one_tile)] for _ in range(ROUNDS)]
        library, ours, tile = 1000 * np.median(rounds, axis=0)
        rows[suffix.upper()] = {"library_ms": library, "icvit_ms": ours, "speed_ratio": library / ours, "tile_ms": tile}
    return Result(f"Reading about 130 MB of uncompressed pixels, and one tile of {TILE} x {TILE}", rows)


BENCHMARKS = {"reading": vendor_formats}
