"""Origins that are less or more than a file: a plane of one, a stack of several, a member of an OME-TIFF set."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from icvit.errors import require
from icvit.packing.origins import File, blaming
from icvit.packing.readers import ome_sets
from icvit.packing.readers.base import Raster, Selection


@dataclass(frozen=True, slots=True)
class Plane(File):
    """What LoadData's `Series_`, `Frame_` and `Channel_` choose. Each counts from 0, as Bio-Formats does."""

    series: int
    frame: int | None
    channel: int | None
    shared: bool  # other channels of the row are other frames of this file

    @property
    def marks(self) -> str:
        """For an id. The first plane has none, as most tables state it for files that have no other."""
        chosen = (("s", self.series), ("n", self.frame), ("n", self.channel))
        return "".join(f"#{letter}{number}" for letter, number in chosen if number)

    def part(self) -> str:
        return f"#s{self.series}" if self.series else ""

    @contextmanager
    def open(self) -> Iterator[list[Raster]]:
        path, series, frame = Path(self.path), self.series, self.frame
        with File(self.path).open() as rasters:
            if ".ome" in path.name.lower() and path.is_file() and (metadata := ome_sets.metadata_of(path)):
                if not (series or frame):  # which then says no more than the file's name does
                    series, own = ome_sets.first_plane(path, metadata)
                    frame = None if frame is None else own
                count, rasters = len(ome_sets.description(metadata).images), ome_sets.open_images(metadata, [series])
            else:
                count, rasters = len(rasters), rasters[series : series + 1]
            require(rasters, f"it has {count} series, counted from 0, and no series {series}. Correct `Series_`.")
            yield [self._chosen(rasters[0], frame)]

    def _chosen(self, raster: Raster, frame: int | None) -> Raster:
        axes = raster.axes if "Y" in raster.axes else raster.axes[:-2] + "YX"
        places: dict[int, int] = {}
        stacks = [place for place, axis in enumerate(axes) if axis not in "YXS" and raster.shape[place] > 1]
        if frame is not None:
            if not stacks and "S" in axes and (frame or self.shared):
                stacks = [axes.index("S")]
            sizes = [raster.shape[place] for place in stacks]
            count = math.prod(sizes)
            require(frame < count, f"it has {count} planes, counted from 0, and no {frame}. Correct `Frame_`.")
            places = dict(zip(stacks, map(int, np.unravel_index(frame, sizes or [1])), strict=False))
        bands = [axes.index(axis) for axis in "SC" if axis in axes and raster.shape[axes.index(axis)] > 1]
        if self.channel is not None:
            count = raster.shape[bands[0]] if bands else 1
            require(self.channel < count, f"it has {count} channels and no {self.channel}. Correct `Channel_`.")
            places |= dict.fromkeys(bands[:1], self.channel)
        return _narrowed(replace(raster, axes=axes, part=""), places, bands)


def _narrowed(raster: Raster, places: dict[int, int], bands: list[int]) -> Raster:
    """With one index along each axis of `places`."""

    def moved(selection: Selection) -> Selection:
        return tuple(slice(places[at], places[at] + 1) if at in places else part for at, part in enumerate(selection))

    for band in (places[place] for place in bands if place in places):
        scales = raster.coding.scales[band : band + 1] or raster.coding.scales  # one may serve all
        raster = replace(raster, channels=(), coding=replace(raster.coding, scales=scales, alpha=False))
    read, valid, check = raster.read, raster.valid, raster.check
    return replace(
        raster,
        shape=tuple(1 if place in places else size for place, size in enumerate(raster.shape)),
        read=lambda selection: read(moved(selection)),
        valid=valid and (lambda selection: valid(moved(selection))),
        check=check and (lambda selection: check(moved(selection))),
    )


@dataclass(frozen=True, slots=True)
class Stack(File):
    """Files that hold one slice or frame each. `path` is the first."""

    frames: tuple[tuple[str, ...], ...]  # the paths of each one's slices

    def __str__(self) -> str:
        return f"{self.path} and {len(self.frames) * len(self.frames[0]) - 1:,} more files"

    def stamp(self) -> str:
        return ";".join(File(path).stamp() for slices in self.frames for path in slices)

    @contextmanager
    def open(self) -> Iterator[list[Raster]]:
        with File(self.path).open() as rasters:
            yield [self._stacked(series, raster) for series, raster in enumerate(rasters)]

    def _stacked(self, series: int, first: Raster) -> Raster:
        sizes = {"T": len(self.frames), "Z": len(self.frames[0])}
        sizes = {axis: size for axis, size in sizes.items() if size > 1}
        own = dict(zip(first.axes, first.shape, strict=True))
        require(
            all(own.get(axis, 1) == 1 for axis in sizes),
            "their names count slices or frames, and each has its own too. Pass --pattern none if each is an image.",
        )

        def gather(selection: Selection, mask: bool) -> np.ndarray:
            along, window = dict(zip(sizes, selection, strict=False)), selection[len(sizes) :]
            paths = [
                path for slices in self.frames[along.get("T", slice(1))] for path in slices[along.get("Z", slice(1))]
            ]
            planes = [self._read(path, series, first, window, mask) for path in paths]
            return np.reshape(planes, [part.stop - part.start for part in selection])

        axes = "".join([*sizes, *("Q" if axis in sizes else axis for axis in first.axes)])
        return replace(
            first,
            axes=axes,
            shape=(*sizes.values(), *first.shape),
            read=partial(gather, mask=False),
            valid=first.valid and partial(gather, mask=True),
            check=None,
        )

    def _read(self, path: str, series: int, first: Raster, window: Selection, mask: bool) -> np.ndarray:
        with blaming(path), File(path).open() as rasters:
            require(
                series < len(rasters) and _form(rasters[series]) == _form(first),
                f"its size, type, channels or tags differ from those of {self.path}, whose stack it is named as a part "
                "of. Pass --pattern none if each file is an image.",
            )
            raster, shape = rasters[series], [part.stop - part.start for part in window]
            return np.broadcast_to(raster.valid(window), shape) if mask and raster.valid else raster.read(window)


def _form(raster: Raster) -> str:
    """As text, in which a nodata of NaN equals another."""
    return repr((raster.shape, raster.dtype, raster.channels, raster.nodata, raster.coding, raster.valid is None))


@dataclass(frozen=True, slots=True)
class SetMember(File):
    """The images that begin in this file, as `metadata` describes them. The file need not point there."""

    metadata: str
    files: tuple[str, ...]  # all that hold their planes

    def stamp(self) -> str:
        return ";".join(File(path).stamp() for path in (self.metadata, *self.files))

    @contextmanager
    def open(self) -> Iterator[list[Raster]]:
        yield ome_sets.open_member(Path(self.path), Path(self.metadata))
