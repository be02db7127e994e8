"""Zeiss CZI. Each scene is an image, with a mosaic's tiles in their places. Attachments, such as the label, are not."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import imagecodecs
import numpy as np
from tifffile import FileHandle

from icvit.errors import require
from icvit.packing import left_out
from icvit.packing.placement import Placement
from icvit.packing.readers import planes, slides
from icvit.packing.readers.arrays import read_uncompressed
from icvit.packing.readers.base import (
    CUT_SHORT,
    Raster,
    Reader,
    Selection,
    check_decodable,
    needs,
    part_name,
    remembered,
)

SEPARATE_IMAGES = "SBVIRH"  # scene, block, view, illumination, rotation, phase
PHOTOGRAPHS = ("Label", "SlidePreview", "Prescan")
UNCOMPRESSED, JPEG, LZW, JPEG_XR, ZSTD, ZSTD_WITH_HEADER = 0, 1, 2, 4, 5, 6


class Tile(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int
    position: int  # of its subblock in the file


class Czi(Reader):
    name = "CZI"
    suffixes, signatures = (".czi",), (b"ZISRAWFILE",)

    @contextmanager
    def open(self, path: Path) -> Iterator[list[Raster]]:
        needs(self.name, "czifile", "'czifile<2020'")
        yield _rasters(path)


@remembered
def _rasters(path: Path) -> list[Raster]:
    import czifile

    with czifile.CziFile(path, multifile=False) as file:
        _check_whole(path, file.header)
        blocks, about = file.subblock_directory, ElementTree.fromstring(file.metadata())
        attached = file.attachment_directory if file.header.attachment_directory_position else []
    left_out.note({slides.PHOTOGRAPHS: sum(attachment.name in PHOTOGRAPHS for attachment in attached)})
    require(not any(block.file_part for block in blocks), "it goes on in other files. Save it as one file in ZEN.")
    scenes = defaultdict(list)
    for block in sorted(blocks, key=lambda block: block.mosaic_index or 0):  # later tiles lie on top
        if block.stored_shape == block.shape:  # the others are a pyramid's smaller levels
            start = dict(zip(block.axes, block.start, strict=True))
            scenes[tuple(start.get(axis, 0) for axis in SEPARATE_IMAGES)].append(block)
    require(scenes, "it holds no image at full resolution. Export it from ZEN as OME-TIFF.")
    channels = sorted({_place(block).c for scene in scenes.values() for block in scene})
    described = about.findall("Metadata/Information/Image/Dimensions/Channels/Channel")
    described = described or about.findall("Metadata/DisplaySetting/Channels/Channel")
    names = tuple(described[c].get("Name", "") for c in channels if c < len(described))
    y, x = (about.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value") for axis in "YX")
    images = [_scene(path, scenes[key], channels) for key in sorted(scenes)]
    images = [
        image
        and replace(image, channels=names, part=part_name(n, len(images)), placement=Placement.of_lengths(y, x, "m"))
        for n, image in enumerate(images)
    ]
    return planes.finished(images, len(images))


def _check_whole(path: Path, header: Any) -> None:
    """czifile would look for what is left of a truncated file, and go on with that."""
    import czifile

    require(header.directory_position and not header.file_part, "it has no directory of its own. Save it again in ZEN.")
    with FileHandle(path) as handle:
        for position in (header.directory_position, header.metadata_position, header.attachment_directory_position):
            require(position + 32 <= handle.size, CUT_SHORT)
            segment = czifile.Segment(handle, position)
            require(segment.data_offset + segment.allocated_size <= handle.size, CUT_SHORT)


def _place(block: Any) -> planes.Place:
    start = dict(zip(block.axes, block.start, strict=True))
    return planes.Place(*(start.get(axis, 0) for axis in "TZC"))


def _scene(path: Path, blocks: list[Any], channels: list[int]) -> Raster | None:
    found: dict[planes.Place, list[Tile]] = defaultdict(list)
    for block in blocks:
        (top, height), (left, width) = ((block.start[at], block.shape[at]) for at in map(block.axes.index, "YX"))
        require(np.prod(block.shape[:-1]) == height * width, "it is a line scan. Export it from ZEN as OME-TIFF.")
        place = _place(block)
        found[place._replace(c=channels.index(place.c))].append(
            Tile(top, left, top + height, left + width, block.file_position)
        )
    types = [np.dtype(name) for name in {block.dtype for block in blocks}]
    require(len({kind.shape for kind in types}) == 1, "it mixes colour and grey channels. Export them apart.")
    dtype, samples = np.result_type(*(kind.base for kind in types)), min(blocks[0].shape[-1], 3)
    boxes = np.array([tile[:4] for tiles in found.values() for tile in tiles])
    (top, left), (bottom, right) = boxes[:, :2].min(axis=0).tolist(), boxes[:, 2:].max(axis=0).tolist()

    def stitch(tiles: list[Tile], rows: slice, columns: slice, coverage: bool = False) -> np.ndarray:
        if len(tiles) == 1 and tiles[0][:4] == (top, left, bottom, right) and not coverage:
            return _read_tile(path, tiles[0], (rows, columns))
        pixels = np.zeros((rows.stop - rows.start, columns.stop - columns.start, samples), bool if coverage else dtype)
        y, x = top + rows.start, left + columns.start
        for tile in tiles:
            y0, y1 = max(tile.top, y), min(tile.bottom, y + pixels.shape[0])
            x0, x1 = max(tile.left, x), min(tile.right, x + pixels.shape[1])
            if y0 < y1 and x0 < x1:
                inside = slice(y0 - tile.top, y1 - tile.top), slice(x0 - tile.left, x1 - tile.left)
                pixels[y0 - y : y1 - y, x0 - x : x1 - x] = coverage or _read_tile(path, tile, inside)
        return pixels

    shape = bottom - top, right - left, samples
    raster = planes.assemble(found, len(channels), shape, dtype, stitch)
    layouts = {tuple(tile[:4] for tile in tiles) for tiles in found.values()}
    if raster is None or all(_covers(np.array(layout), top, left, bottom, right) for layout in layouts):
        return raster
    with left_out.counting():  # noted above
        covered = planes.assemble(found, len(channels), shape, np.dtype(bool), partial(stitch, coverage=True))
    return replace(raster, valid=covered.read if covered else None)


def _covers(boxes: np.ndarray, top: int, left: int, bottom: int, right: int) -> bool:
    """Whether (n, 4) tiles leave no gap, along each row where a tile begins or has just ended."""
    boxes = boxes[boxes[:, 1].argsort()]
    for y in {top, *boxes[:, 2].tolist()} - {bottom}:
        row = boxes[(boxes[:, 0] <= y) & (y < boxes[:, 2])]
        if (np.append(row[:, 1], right) > np.maximum.accumulate(np.append(left, row[:, 3]))).any():
            return False
    return True


def _read_tile(path: Path, tile: Tile, window: Selection) -> np.ndarray:
    """(h, w, samples), in the order red, green, blue."""
    import czifile

    with FileHandle(path) as handle:
        block = czifile.Segment(handle, tile.position).data()
        require(block.data_offset + block.data_size <= handle.size, CUT_SHORT)
        shape, dtype = (tile.bottom - tile.top, tile.right - tile.left, block.shape[-1]), np.dtype(block.dtype).base
        if block.compression == UNCOMPRESSED:
            pixels = read_uncompressed(path, block.data_offset, shape, dtype, (*window, slice(0, shape[2])))
        else:
            check_decodable(shape, dtype)
            pixels = _decoded(block.data(raw=True), block.compression).view(dtype).reshape(shape)[window]
    return pixels[..., :3] if block.compression in (JPEG, JPEG_XR) else pixels[..., 2::-1]


def _decoded(data: bytes, compression: int) -> np.ndarray:
    """czifile does not know zstd, which is what ZEN now writes."""
    if compression in (JPEG, JPEG_XR):
        return imagecodecs.jpeg8_decode(data) if compression == JPEG else imagecodecs.jpegxr_decode(data)
    require(compression in (LZW, ZSTD, ZSTD_WITH_HEADER), "it holds a camera's raw data. Process it in ZEN first.")
    header = data[: data[0]] if compression == ZSTD_WITH_HEADER else b""
    decode = imagecodecs.lzw_decode if compression == LZW else imagecodecs.zstd_decode
    decoded = np.frombuffer(decode(data[len(header) :]), np.uint8)
    if header[1:3] == b"\1\1":  # all low bytes come before all high bytes
        low, high = decoded.reshape(2, -1)
        return high.astype("<u2") << 8 | low
    return decoded
