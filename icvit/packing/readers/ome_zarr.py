"""OME-Zarr images and plates, at full resolution."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from icvit.errors import require
from icvit.packing import left_out
from icvit.packing.placement import UNSTATED, Placement
from icvit.packing.readers import ome, slides
from icvit.packing.readers.base import Raster, Reader, Selection, check_decodable, needs, remembered
from icvit.packing.readers.zarr_chunks import Chunks, has_chunks

AXES = {"t": "T", "c": "C", "z": "Z", "y": "Y", "x": "X"}
DESCRIPTION = "OME/METADATA.ome.xml"


def is_zarr(folder: Path) -> bool:
    return (folder / "zarr.json").is_file() or (folder / ".zgroup").is_file()


def seems_zarr(folder: Path) -> bool:
    """Also a bare array, or a store that has lost its hidden files, which must not be passed over as other files."""
    return is_zarr(folder) or folder.suffix.lower() == ".zarr" or (folder / ".zarray").is_file()


def images_in(folder: Path) -> list[tuple[Path, str | None]]:
    """The folder of each image below `folder`, with its well if it lies in a plate."""
    attributes = _attributes(folder)
    if "multiscales" in attributes:
        return [(folder, None)]
    if "plate" in attributes:
        wells = [well["path"] for well in attributes["plate"]["wells"]]
        return [(image, well.replace("/", "")) for well in wells for image, _ in images_in(_below(folder, well))]
    if "well" in attributes:
        return [(_below(folder, image["path"]), None) for image in attributes["well"]["images"]]
    series = [child for child in folder.iterdir() if child.name.isdecimal() and is_zarr(child)]  # from bioformats2raw
    if (folder / DESCRIPTION).is_file():  # a series that it describes must be there
        series = list({*series, *(_below(folder, name) for name in _descriptions(folder / DESCRIPTION))})
    require(series, f"{folder} has no OME-Zarr image, well or plate metadata. Save it as OME-Zarr.")
    return [(child, None) for child in sorted(series, key=lambda child: int(child.name))]


class OmeZarr(Reader):
    name = "OME-Zarr"

    def recognises(self, path: Path, head: bytes) -> bool:
        return not head and path.is_dir()

    @contextmanager
    def open(self, path: Path) -> Iterator[list[Raster]]:
        yield [_raster(image, "/".join(image.relative_to(path).parts)) for image in specimens(path)]


def specimens(folder: Path) -> dict[Path, str | None]:
    """The images below `folder` with their wells, without a slide's label and overview."""
    images = dict(images_in(folder))
    kept = {image: well for image, well in images.items() if not _is_photograph(image, len(images))}
    left_out.note({slides.PHOTOGRAPHS: len(images) - len(kept)})
    return kept


def _is_photograph(folder: Path, images: int) -> bool:
    if described := _description(folder):
        return slides.is_described_as_photograph(described, images)
    pyramids = _attributes(folder).get("multiscales", []) if is_zarr(folder) else []  # else opening it will say so
    return any(slides.is_named_as_photograph(pyramid.get("name") or "", False, images) for pyramid in pyramids)


def _raster(folder: Path, part: str) -> Raster:
    needs("OME-Zarr", "zarr")
    import zarr

    attributes = _attributes(folder)
    pyramid = attributes["multiscales"][0]
    level, *smaller = (_below(folder, dataset["path"]) for dataset in pyramid["datasets"])
    array = zarr.open_array(level, mode="r")
    require(
        "pickle" not in str(array.metadata).lower(), "it is stored as pickles, which can run code. Save it with zstd."
    )
    check_decodable(array.chunks, array.dtype)
    require(has_chunks(level), f"{level} has no chunks, so it would read as one flat colour. Copy it again.")
    names = [axis["name"] if isinstance(axis, dict) else axis for axis in pyramid.get("axes", "tczyx")]
    axes = "".join(AXES.get(name.lower(), "Q") for name in names)
    channels = tuple(channel.get("label") or "" for channel in attributes.get("omero", {}).get("channels", []))
    placement = _placement(pyramid, axes)
    if described := _description(folder):
        numbered = all(re.fullmatch(r"(Channel ?\d+)?", name) for name in channels)
        channels = described.channels if numbered and any(described.channels) else channels
        placement = placement if placement.pixel_size else described.placement

    def read(selection: Selection) -> np.ndarray:
        return np.asarray(array[selection])

    check = Chunks(array, level, smaller).check
    return Raster(axes, array.shape, array.dtype, read, channels, part=part, placement=placement, check=check)


def _description(folder: Path) -> ome.OmeImage | None:
    """From the OME-XML that bioformats2raw keeps at the top of a store: above a series, or a plate's row and well."""
    for store in folder.parents[:3]:
        if (store / DESCRIPTION).is_file():
            return _descriptions(store / DESCRIPTION).get(folder.relative_to(store).as_posix())
    return None


@remembered
def _descriptions(path: Path) -> dict[str, ome.OmeImage]:
    """By each image's path in the store."""
    images, store = ome.parse(path.read_bytes()).images, path.parent.parent
    paths = _attributes(path.parent).get("series") if is_zarr(path.parent) else None
    if not paths and "plate" in _attributes(store):
        paths = [image.relative_to(store).as_posix() for image, _ in images_in(store)]
    return dict(zip(paths or map(str, range(len(images))), images, strict=False))


def _placement(pyramid: dict[str, Any], axes: str) -> Placement:
    steps = [
        step for holder in (pyramid["datasets"][0], pyramid) for step in holder.get("coordinateTransformations", [])
    ]
    scales = [step["scale"] for step in steps if "scale" in step]
    if not (scales and "axes" in pyramid and {"Y", "X"} <= set(axes)):
        return UNSTATED
    y, x = (math.prod(scale[axes.index(axis)] for scale in scales) for axis in "YX")
    return Placement.of_lengths(y, x, pyramid["axes"][axes.index("X")].get("unit"))


def _attributes(folder: Path) -> dict[str, Any]:
    if (folder / "zarr.json").is_file():
        attributes = json.loads((folder / "zarr.json").read_bytes()).get("attributes", {})
        return attributes.get("ome", attributes)
    require(is_zarr(folder), f"{folder} is not an image or an OME-Zarr folder. Check the path, or copy it again.")
    return json.loads((folder / ".zattrs").read_bytes()) if (folder / ".zattrs").is_file() else {}


def _below(folder: Path, path: str) -> Path:
    child = folder / path
    inside = child != folder and child.is_relative_to(folder) and ".." not in Path(path).parts
    require(inside, f"{folder} refers to '{path}', which is not inside it. Save it again.")
    return child
