"""OME-Zarr images and plates, at full resolution."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from icvit.errors import require
from icvit.packing.placement import UNSTATED, Placement
from icvit.packing.readers.base import Raster, Reader, Selection, check_decodable

AXES = {"t": "T", "c": "C", "z": "Z", "y": "Y", "x": "X"}


def is_zarr(folder: Path) -> bool:
    return (folder / "zarr.json").is_file() or (folder / ".zgroup").is_file()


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
    require(series, f"{folder} has no OME-Zarr image, well or plate metadata. Save it as OME-Zarr.")
    return [(child, None) for child in sorted(series, key=lambda child: int(child.name))]


class OmeZarr(Reader):
    name = "OME-Zarr"

    def recognises(self, path: Path, head: bytes) -> bool:
        return not head and path.is_dir()

    @contextmanager
    def open(self, path: Path) -> Iterator[list[Raster]]:
        yield [_raster(image, "/".join(image.relative_to(path).parts)) for image, _ in images_in(path)]


def _raster(folder: Path, part: str) -> Raster:
    require(find_spec("zarr"), "OME-Zarr needs zarr. Run: pip install zarr")
    import zarr

    attributes = _attributes(folder)
    pyramid = attributes["multiscales"][0]
    array = zarr.open_array(_below(folder, pyramid["datasets"][0]["path"]), mode="r")
    require(
        "pickle" not in str(array.metadata).lower(), "it is stored as pickles, which can run code. Save it with zstd."
    )
    check_decodable(array.chunks, array.dtype)
    names = [axis["name"] if isinstance(axis, dict) else axis for axis in pyramid.get("axes", "tczyx")]
    axes = "".join(AXES.get(name.lower(), "Q") for name in names)
    channels = tuple(channel.get("label") or "" for channel in attributes.get("omero", {}).get("channels", []))

    def read(selection: Selection) -> np.ndarray:
        return np.asarray(array[selection])

    return Raster(axes, array.shape, array.dtype, read, channels, part=part, placement=_placement(pyramid, axes))


def _placement(pyramid: dict[str, Any], axes: str) -> Placement:
    steps = [
        step for holder in (pyramid["datasets"][0], pyramid) for step in holder.get("coordinateTransformations", [])
    ]
    scales = [step["scale"] for step in steps if "scale" in step]
    if not (scales and {"Y", "X"} <= set(axes)):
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
