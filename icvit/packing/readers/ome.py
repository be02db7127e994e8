"""OME-XML, which describes the images of OME-TIFF files and of converted Zarr stores."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from icvit.packing.placement import IN_MICROMETRES, MICROMETRE, Placement

TYPES = {"float": "float32", "double": "float64", "bit": "bool", "complex": "complex64", "double-complex": "complex128"}


class Run(NamedTuple):
    """Planes that follow one another in a file."""

    start: tuple[int, ...]  # along the image's `order`
    file: str  # empty for the one that holds the XML
    page: int
    pages: int | None  # None for all of the file's pages


@dataclass(frozen=True)
class OmeImage:
    name: str
    order: str  # of T, Z and C, the slowest first
    sizes: dict[str, int]  # also of Y, X and S
    dtype: np.dtype
    channels: tuple[str, ...]
    placement: Placement
    runs: tuple[Run, ...]

    @property
    def plane_count(self) -> int:
        return math.prod(self.sizes[axis] for axis in self.order)

    @cached_property
    def files(self) -> list[str]:
        """In the order of their planes."""
        return list(dict.fromkeys(run.file for run in sorted(self.runs, key=lambda run: run.start)))


@dataclass(frozen=True)
class Ome:
    images: list[OmeImage]
    metadata_file: str | None  # where the description is, if not here

    @cached_property
    def images_by_file(self) -> dict[str, list[int]]:
        numbers = defaultdict(list)
        for number, image in enumerate(self.images):
            for file in image.files:
                numbers[file].append(number)
        return dict(numbers)

    @property
    def is_set(self) -> bool:
        return bool(self.metadata_file) or len(self.images_by_file) > 1


def parse(text: str | bytes) -> Ome:
    root = ElementTree.fromstring(text)
    pointer = root.find("{*}BinaryOnly")
    images = [
        _image(image.get("Name", ""), pixels, root.get("UUID"))
        for image in root.findall("{*}Image")
        for pixels in image.findall("{*}Pixels")
    ]
    return Ome(images, None if pointer is None else pointer.get("MetadataFile"))


def _image(name: str, pixels: ElementTree.Element, own_uuid: str | None) -> OmeImage:
    channels, stated = pixels.findall("{*}Channel"), pixels.get
    sizes = {axis: int(stated(f"Size{axis}", 1)) for axis in "TZCYX"}
    sizes["S"] = int(channels[0].get("SamplesPerPixel", 1)) if channels else 1
    sizes["C"] = max(sizes["C"] // sizes["S"], 1)
    order, kind = stated("DimensionOrder", "XYCZT")[:1:-1], stated("Type", "uint8").lower()
    y, x = (
        float(stated(f"PhysicalSize{axis}", 0)) * IN_MICROMETRES.get(stated(f"PhysicalSize{axis}Unit", MICROMETRE), 0)
        for axis in "YX"
    )
    names = tuple(channel.get("Name") or channel.get("Fluor") or "" for channel in channels)
    runs = tuple(_run(data, order, own_uuid) for data in pixels.findall("{*}TiffData"))
    return OmeImage(name, order, sizes, np.dtype(TYPES.get(kind, kind)), names, Placement.of_lengths(y, x), runs)


def _run(data: ElementTree.Element, order: str, own_uuid: str | None) -> Run:
    uuid = data.find("{*}UUID")
    elsewhere = uuid is not None and (own_uuid is None or (uuid.text or "").strip() != own_uuid)  # whatever its name
    file = uuid.get("FileName", "").replace("\\", "/") if elsewhere and uuid is not None else ""
    count = int(data.get("PlaneCount") or data.get("NumPlanes") or "IFD" in data.attrib)
    return Run(tuple(int(data.get(f"First{axis}", 0)) for axis in order), file, int(data.get("IFD", 0)), count or None)
