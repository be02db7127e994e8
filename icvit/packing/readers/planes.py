"""Images that are stored plane by plane, in acquisitions that may have been stopped before their end."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from icvit.errors import require
from icvit.packing import left_out
from icvit.packing.readers.base import Raster, Selection

Plane = TypeVar("Plane")  # whatever a format needs to find one


class Place(NamedTuple):
    t: int
    z: int
    c: int


def assemble(
    planes: Mapping[Place, Plane],
    channels: int,
    shape: tuple[int, int, int],
    dtype: np.dtype,
    read_plane: Callable[[Plane, slice, slice], np.ndarray],
    order: str = "TZC",
) -> Raster | None:
    """The frames that have every slice and channel, or None without any.

    `shape` is a plane's (height, width, samples), and `read_plane` gives such a window from its rows and columns.
    """
    found: dict[int, dict[int, int]] = defaultdict(lambda: defaultdict(int))  # channels, by frame and slice
    for t, z, _ in planes:
        found[t][z] += 1
    whole = {t: {z for z, count in slices.items() if count == channels} for t, slices in sorted(found.items())}
    slices = max(whole.values(), key=len, default=set())
    if not slices:
        left_out.note({"images that were stopped before all their channels were taken": 1})
        return None
    along = {"T": [t for t in whole if whole[t] >= slices], "Z": sorted(slices), "C": list(range(channels))}
    left_out.note({"planes of unfinished frames or slices": len(planes) - len(along["T"]) * len(slices) * channels})

    def read(selection: Selection) -> np.ndarray:
        *stacks, rows, columns, samples = selection
        shape = [part.stop - part.start for part in selection]
        places = itertools.product(*(along[axis][part] for axis, part in zip(order, stacks, strict=True)))
        chosen = [planes[Place(*(place[order.index(axis)] for axis in "TZC"))] for place in places]
        if len(chosen) == 1:  # which saves a copy
            return np.asarray(read_plane(chosen[0], rows, columns)[None, None, None, ..., samples], dtype)
        pixels = np.empty((len(chosen), *shape[3:]), dtype)
        for target, plane in zip(pixels, chosen, strict=True):
            target[:] = read_plane(plane, rows, columns)[..., samples]
        return pixels.reshape(shape)

    return Raster(f"{order}YXS", (*(len(along[axis]) for axis in order), *shape), dtype, read)


def finished(images: list[Raster | None], planned: int) -> list[Raster]:
    """The last of several positions may have been cut off, but a lone image without all its channels is damaged."""
    require(planned > 1 or any(images), "it is incomplete: no frame has all its channels. Copy it again.")
    return [image for image in images if image]
