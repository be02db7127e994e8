"""Imaging mass cytometry's MCD. Each acquisition is an image; the photographs of the slide are not."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from icvit.errors import require
from icvit.packing import left_out
from icvit.packing.placement import Placement
from icvit.packing.readers import slides
from icvit.packing.readers.arrays import read_uncompressed
from icvit.packing.readers.base import CUT_SHORT, Raster, Reader, Selection, needs, part_name, remembered

FLOAT = np.dtype("<f4")
COORDINATES = 3  # x, y and z come before each pixel's channels


class Mcd(Reader):
    name = "MCD"
    suffixes = (".mcd",)

    def recognises(self, path: Path, head: bytes) -> bool:
        return b"CytofShared" in head or path.suffix.lower() == ".mcd"

    @contextmanager
    def open(self, path: Path) -> Iterator[list[Raster]]:
        needs(self.name, "readimc imageio pandas")  # readimc does not ask for the other two
        yield _rasters(path)


@remembered
def _rasters(path: Path) -> list[Raster]:
    import readimc

    with readimc.MCDFile(path) as file:
        _check_whole(path)
        found = [_raster(path, acquisition) for slide in file.slides for acquisition in slide.acquisitions]
        photographs = sum(len(slide.panoramas) for slide in file.slides)
    left_out.note({slides.PHOTOGRAPHS: photographs, "acquisitions that were never started": found.count(None)})
    require(any(found), "it holds no acquisition with pixels. Copy it again, once the run has ended.")
    return [replace(raster, part=part_name(number, len(found))) for number, raster in enumerate(found) if raster]


def _check_whole(path: Path) -> None:
    """A second document may follow the one that readimc needs."""
    last, opening, closing = (tag.encode("utf-16-le") for tag in ("</MCDSchema>", "<MCDPublic", "</MCDPublic>"))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        after = content.rfind(last)
        require(content.find(opening, after) < 0 or content.find(closing, after) > 0, CUT_SHORT)


def _raster(path: Path, acquisition: Any) -> Raster | None:
    """Its whole rows. readimc goes through all pixels for any window, and gives zeros for those never ablated."""
    start, end = (int(acquisition.metadata[f"Data{side}Offset"]) for side in ("Start", "End"))
    require(end <= path.stat().st_size, CUT_SHORT)
    width, values = acquisition.width_px or 0, COORDINATES + acquisition.num_channels
    ablated = (end - start + 1) // (values * FLOAT.itemsize)  # some versions end one byte early
    if not 0 < width <= ablated:
        return None
    require(acquisition.metadata["ValueBytes"] == "4", "its values are not 32-bit floats. Export it as OME-TIFF.")
    height = min(ablated // width, acquisition.height_px)
    left_out.note({"rows of acquisitions that were stopped early": acquisition.height_px - height})

    def read(selection: Selection) -> np.ndarray:
        rows, columns, channels = selection
        records = read_uncompressed(path, start, (height, width, values), FLOAT, (rows, columns, slice(0, values)))
        y, x = np.ogrid[rows, columns]
        in_order = (records[..., 0] == x).all() and (records[..., 1] == y).all()
        require(in_order, f"the pixels of acquisition {acquisition.id} are out of order. Export it as OME-TIFF.")
        return records[..., COORDINATES:][..., channels]

    # A metal alone would match the channels of two panels that put different antibodies on it.
    labelled = zip(acquisition.channel_names, acquisition.channel_labels, strict=True)
    names = tuple(label if label.startswith(metal) else f"{metal}_{label}".rstrip("_") for metal, label in labelled)
    placement = Placement.of_lengths(acquisition.pixel_size_y_um, acquisition.pixel_size_x_um)
    return Raster("YXC", (height, width, acquisition.num_channels), FLOAT, read, names, placement=placement)
