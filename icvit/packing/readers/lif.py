"""Leica LIF. Each series is an image, and so is each stage position or unmerged tile of one."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from icvit.errors import require
from icvit.packing import left_out
from icvit.packing.placement import Placement
from icvit.packing.readers import planes
from icvit.packing.readers.base import CUT_SHORT, Raster, Reader, needs, part_name, remembered

X, Y, Z, T, EMISSION, EXCITATION = 1, 2, 3, 4, 5, 9  # dimensions
NAMES = (  # the first that names every channel
    (".//ChannelProperty[Key='DyeName']/Value", None),
    (".//WideFieldChannelInfo", "UserDefName"),
    (".//WideFieldChannelInfo", "FluoCubeName"),
    ("ImageDescription/Channels/ChannelDescription", "LUTName"),
)


class Dimension(NamedTuple):
    size: int = 1
    stride: int = 0  # in bytes
    metres: float = 0  # from one pixel to the next

    @property
    def offsets(self) -> list[int]:
        return [index * self.stride for index in range(self.size)]


class Lif(Reader):
    name = "LIF"
    suffixes = (".lif",)

    def recognises(self, path: Path, head: bytes) -> bool:
        return head.startswith(b"\x70\0\0\0") and head[8:9] == b"\x2a"

    @contextmanager
    def open(self, path: Path) -> Iterator[list[Raster]]:
        needs(self.name, "liffile")
        yield _rasters(path)


@remembered
def _rasters(path: Path) -> list[Raster]:
    import liffile

    with liffile.LifFile(path) as file:
        root, blocks = file.xml_element, file.memory_blocks
    left_out.note({"lifetime (FLIM) recordings": len(root.findall(".//Data/SingleMoleculeDetection[@IsImage='true']"))})
    images: list[Raster | None] = []
    for element in root.iter("Element"):
        about, memory = element.find("Data/Image"), element.find("Memory")
        if about is not None and memory is not None and int(memory.get("Size", 0)):
            block = blocks.get(memory.get("MemoryBlockID", ""))
            require(block and block.offset + block.size <= path.stat().st_size, CUT_SHORT)
            images += _series(path, about, block)
    images = [image and replace(image, part=part_name(number, len(images))) for number, image in enumerate(images)]
    return planes.finished(images, len(images))


def _series(path: Path, about: Element, block: Any) -> list[Raster | None]:
    described = about.findall("ImageDescription/Dimensions/DimensionDescription")
    dimensions = {int(each.attrib["DimID"]): _dimension(each) for each in described}
    if not {X, Y} <= dimensions.keys():
        left_out.note({"line scans and spectra": 1})
        return []
    x, y, z, t, *spectra = (dimensions.pop(axis, Dimension()) for axis in (X, Y, Z, T, EMISSION, EXCITATION))
    channels, names = about.findall("ImageDescription/Channels/ChannelDescription"), _channel_names(about)
    if [channel.get("ChannelTag") for channel in channels] == ["3", "2", "1"]:  # blue, green, red
        channels, names = channels[::-1], names[::-1]
    bands = [
        (int(channel.attrib["BytesInc"]) + sum(offsets), _dtype(channel))
        for channel in channels
        for offsets in itertools.product(*(spectrum.offsets for spectrum in spectra))
    ]

    def read(plane: tuple[int, np.dtype], rows: slice, columns: slice) -> np.ndarray:
        start, dtype = plane[0] + rows.start * y.stride + columns.start * x.stride, plane[1]
        height, width = rows.stop - rows.start, columns.stop - columns.start
        span = np.memmap(path, "u1", "r", start, (height - 1) * y.stride + (width - 1) * x.stride + dtype.itemsize)
        return np.ndarray((height, width, 1), dtype, span, strides=(y.stride, x.stride, 0))

    images, last_pixel = [], y.offsets[-1] + x.offsets[-1]
    for position in itertools.product(*(dimension.offsets for dimension in dimensions.values())):
        found = {}
        for place in itertools.starmap(planes.Place, np.ndindex(t.size, z.size, len(bands))):
            offset = sum(position) + place.t * t.stride + place.z * z.stride + bands[place.c][0]
            if offset + last_pixel < block.size:  # an acquisition that was stopped has a shorter block
                found[place] = block.offset + offset, bands[place.c][1]
        image = planes.assemble(found, len(bands), (y.size, x.size, 1), np.result_type(*map(_dtype, channels)), read)
        images.append(image and replace(image, channels=names, placement=Placement.of_lengths(y.metres, x.metres, "m")))
    return images


def _dimension(about: Element) -> Dimension:
    size, length = int(about.attrib["NumberOfElements"]), float(about.get("Length", 0))
    step = length / (size - 1) if size > 1 and about.get("Unit") == "m" else 0
    return Dimension(size, int(about.attrib["BytesInc"]), step)


def _dtype(channel: Element) -> np.dtype:
    size = next(size for size in (1, 2, 4, 8) if int(channel.attrib["Resolution"]) <= 8 * size)
    return np.dtype(f"<{'f' if channel.get('DataType') == '1' else 'u'}{size}")


def _channel_names(about: Element) -> tuple[str, ...]:
    count = len(about.findall(NAMES[-1][0]))
    for place, attribute in NAMES:
        names = [(each.get(attribute) if attribute else each.text) or "" for each in about.findall(place)]
        if len(names) == count and all(names):
            return tuple(name.removeprefix("Leica/") for name in names)
    return ()
