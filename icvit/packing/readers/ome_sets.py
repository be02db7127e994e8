"""OME-TIFF in several files. The description is in each of them, in a master file or in a companion file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from tifffile import TiffFile

from icvit.errors import require
from icvit.packing import left_out
from icvit.packing.readers import ome, planes, slides
from icvit.packing.readers.base import Raster, Reader, part_name, remembered
from icvit.packing.readers.tiff_pages import read_plane, refusing_damage

COMPANION_SUFFIXES = (".ome", ".ome.xml")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class Companion(Reader):
    name = "OME companion"

    def recognises(self, path: Path, head: bytes) -> bool:
        return path.name.lower().endswith(COMPANION_SUFFIXES) and b"<" in head[:8]

    @contextmanager
    def open(self, path: Path) -> Iterator[list[Raster]]:
        require(first_files(path), "it names no TIFF files. Convert its images to OME-TIFF.")
        yield open_images(path, range(len(description(path).images)))


@remembered
def description(path: Path) -> ome.Ome:
    """What a file itself says, which is nothing for one that is no OME-TIFF or companion."""
    with path.open("rb") as file:
        head = file.read(8)
    if not head.startswith(TIFF_SIGNATURES):
        return ome.parse(path.read_bytes()) if Companion().recognises(path, head) else ome.Ome([], None)
    with TiffFile(path) as tiff:  # Micro-Manager's own index is more complete than its XML
        text = None if tiff.is_mmstack else tiff.ome_metadata
    return ome.parse(text) if text else ome.Ome([], None)


def metadata_of(path: Path) -> Path | None:
    """The file that describes the set which `path` belongs to, if it belongs to one."""
    own = description(path)
    if own.metadata_file:
        return _member(path, own.metadata_file, must_exist=True)
    companion = path.name.lower().endswith(COMPANION_SUFFIXES) and own.images_by_file
    return path if own.is_set or companion else None


def first_files(metadata: Path) -> dict[Path, list[Path]]:
    """The files that images begin in, each with all the files of those images."""
    found: dict[Path, dict[Path, None]] = {}
    for image in description(metadata).images:
        if files := [_member(metadata, name) for name in image.files]:
            found.setdefault(files[0], {}).update(dict.fromkeys(files))
    return {first: list(files) for first, files in found.items()}


def open_member(path: Path, metadata: Path) -> list[Raster]:
    """The images that begin in `path`, so that a folder gives each once. Failing that, those that it is a part of."""
    described, names = description(metadata), _names(path, metadata)
    numbers = sorted({number for name in names for number in described.images_by_file.get(name, ())})
    require(numbers, f"its description is in {metadata.name}, which does not name it. Give it its former name.")
    if own := [number for number in numbers if described.images[number].files[0] in names]:
        return open_images(metadata, own)
    with left_out.counting():  # noted where they begin
        return [
            replace(raster, begins_in=str(_member(metadata, described.images[number].files[0])))
            for number in numbers
            for raster in open_images(metadata, [number])
        ]


def first_plane(path: Path, metadata: Path) -> tuple[int, int]:
    """The numbers of the image and of the plane that `path` begins with."""
    described = description(metadata)
    for name in _names(path, metadata):
        for number in described.images_by_file.get(name, ()):
            image = described.images[number]
            start = min(run.start for run in image.runs if run.file == name)
            return number, int(np.ravel_multi_index(start, [image.sizes[axis] for axis in image.order]))
    return 0, 0


def _names(path: Path, metadata: Path) -> list[str]:
    return [os.path.relpath(path, metadata.parent).replace(os.sep, "/"), *([""] if path == metadata else [])]


def open_images(metadata: Path, numbers: list[int] | range) -> list[Raster]:
    specimens = _specimens(metadata)
    left_out.note({slides.PHOTOGRAPHS: sum(number not in specimens for number in numbers)})
    images = [_image(metadata, number) for number in numbers if number in specimens]
    return planes.finished(images, len(specimens)) if images else []


@remembered
def _specimens(metadata: Path) -> dict[int, str]:
    """The part that each is, by its number."""
    images = {number: image for number, image in enumerate(description(metadata).images) if image.runs}
    kept = [number for number, image in images.items() if not slides.is_described_as_photograph(image, len(images))]
    return {number: part_name(place, len(kept)) for place, number in enumerate(kept)}


@remembered
def _image(metadata: Path, number: int) -> Raster | None:
    image, found = description(metadata).images[number], {}
    files = {name: _member(metadata, name, must_exist=True) for name in image.files}
    sizes, last = [image.sizes[axis] for axis in image.order], max(image.runs, key=lambda run: run.start).file
    for run in image.runs:
        first, count = int(np.ravel_multi_index(run.start, sizes)), run.pages or image.plane_count
        if run.pages is None or run.file == last:  # where an acquisition was stopped, the pages end early
            count = min(count, len(_page_offsets(files[run.file])) - run.page)
        for step in range(min(count, image.plane_count - first)):
            at = dict(zip(image.order.lower(), map(int, np.unravel_index(first + step, sizes)), strict=True))
            found[planes.Place(**at)] = files[run.file], run.page + step
    shape = image.sizes["Y"], image.sizes["X"], image.sizes["S"]

    def read(plane: tuple[Path, int], rows: slice, columns: slice) -> np.ndarray:
        path, page = plane
        _check_present(path)
        require(not page or page < len(_page_offsets(path)), f"{path.name} is incomplete. Copy it again.")
        pixels = read_plane(path, _page_offsets(path)[page] if page else None, shape, rows, columns)
        require(np.can_cast(pixels.dtype, image.dtype), f"{path.name} does not hold {image.dtype}. Save it again.")
        return pixels

    raster = planes.assemble(found, image.sizes["C"], shape, image.dtype, read, image.order)
    part = _specimens(metadata)[number]
    return raster and replace(raster, channels=image.channels, part=part, placement=image.placement)


@remembered
@refusing_damage()
def _page_offsets(path: Path) -> list[int]:
    with TiffFile(path) as file:
        return [page.offset for page in file.pages]


def _member(metadata: Path, name: str, must_exist: bool = False) -> Path:
    path = Path(os.path.normpath(metadata.parent / name)) if name else metadata
    if must_exist:
        _check_present(path)
    return path


def _check_present(path: Path) -> None:
    require(path.is_file(), f"its set of OME-TIFF files is incomplete: {path} is missing. Copy it, under that name.")
