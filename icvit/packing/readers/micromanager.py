"""Micro-Manager's stack files, by their own index. Each stage position is an image."""

import itertools
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from tifffile import TiffFile, read_micromanager_metadata

from icvit.errors import require
from icvit.packing import left_out
from icvit.packing.placement import Placement
from icvit.packing.readers import planes
from icvit.packing.readers.base import CUT_SHORT, Raster, part_name, remembered
from icvit.packing.readers.tiff_pages import read_plane
from icvit.packing.readers.tiff_tags import plane_metadata

Planes = dict[planes.Place, tuple[Path, int]]  # the file and offset of each page


def open_stack(path: Path) -> list[Raster]:
    return _rasters(path, tuple((file, file.stat().st_size) for file in _files(path)))


def _files(path: Path) -> list[Path]:
    """An acquisition goes on in `name_1`, `name_2` and so on whenever a file reaches 4 GB."""
    name = re.fullmatch(r"(.*?)(_[1-9]\d*)?((?:\.ome)?\.\w+)?", path.name)
    assert name
    stem, suffix = name[1], name[3] or ""
    if not path.with_name(stem + suffix).is_file():  # the number is part of its position's name
        stem += name[2] or ""
    later = (path.with_name(f"{stem}_{number}{suffix}") for number in itertools.count(1))
    return list(dict.fromkeys([path.with_name(stem + suffix), *itertools.takewhile(Path.is_file, later), path]))


@remembered
def _rasters(path: Path, files: tuple[tuple[Path, int], ...]) -> list[Raster]:
    with TiffFile(path) as file:
        page, summary = file.pages.first, (file.micromanager_metadata or {})["Summary"]
        size = summary.get("PixelSize_um") or plane_metadata(page).get("PixelSizeUm")
    shape, dtype = (page.imagelength, page.imagewidth, page.samplesperpixel), np.dtype(page.dtype)
    positions = _positions([other for other, _ in files if _summary(other) == summary], page.nbytes)
    firsts = {number: found[min(found)][0] for number, found in positions.items()}
    involved = [number for number, found in positions.items() if any(file == path for file, _ in found.values())]
    own = [number for number in involved if firsts[number] == path]
    channels = max([int(summary.get("Channels", 1)), *(c + 1 for found in positions.values() for *_, c in found)])
    stated = {"channels": tuple(summary.get("ChNames", ())), "placement": Placement.of_lengths(size, size)}

    def read(plane: tuple[Path, int], rows: slice, columns: slice) -> np.ndarray:
        return read_plane(*plane, shape, rows, columns)

    def image(number: int) -> Raster | None:
        raster = planes.assemble(_with_single_slices_repeated(positions[number]), channels, shape, dtype, read)
        part, first = part_name(number, len(involved)), "" if own else str(firsts[number])
        return raster and replace(raster, part=part, begins_in=first, **stated)  # type: ignore[arg-type]

    with left_out.counting() as reasons:
        images = [image(number) for number in own or involved]
    left_out.note(reasons if own else {})
    return planes.finished(images, int(summary.get("Positions", 1)))


def _summary(path: Path) -> object:
    with path.open("rb") as file:
        return read_micromanager_metadata(file, {"Summary"}).get("Summary")


def _positions(files: list[Path], plane_bytes: int) -> dict[int, Planes]:
    found: dict[int, Planes] = defaultdict(dict)
    for path in files:
        with path.open("rb") as file:
            index = read_micromanager_metadata(file, {"IndexMap"})["IndexMap"]
        require(int(index[:, 4].max(initial=0)) + plane_bytes < path.stat().st_size, f"{path.name}: {CUT_SHORT}")
        for c, z, t, position, offset in index[index[:, 4] > 0].tolist():  # the rest was set aside and never used
            found[position][planes.Place(t, z, c)] = path, offset
    return dict(sorted(found.items()))


def _with_single_slices_repeated(found: Planes) -> Planes:
    """A channel can be taken once for each stack, as brightfield often is."""
    slices = defaultdict(set)
    for _, z, c in found:
        slices[c].add(z)
    every = set().union(*slices.values())
    return {
        place._replace(z=z): page
        for place, page in found.items()
        for z in (every if len(slices[place.c]) == 1 else [place.z])
    }
