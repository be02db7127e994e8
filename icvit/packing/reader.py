"""Reading files as `(C, H, W)` with channel names."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from icvit.data.shards import is_valid
from icvit.errors import UserError, require
from icvit.packing import limits
from icvit.packing.options import Options
from icvit.packing.origins import Origin, blaming
from icvit.packing.placement import UNSTATED, Placement
from icvit.packing.readers.base import Raster

AXES = "NTZCSYX"
STACKS = {"N": "images", "T": "frames", "Z": "slices"}


class Window(NamedTuple):
    y: int
    x: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    @classmethod
    def around(cls, centre: tuple[int, int], side: int) -> "Window":
        return cls(centre[0] - side // 2, centre[1] - side // 2, side, side)

    def within(self, height: int, width: int) -> "Window":
        """The part that lies in an image of that size."""
        y, x = max(self.y, 0), max(self.x, 0)
        return Window(y, x, min(self.y + self.height, height) - y, min(self.x + self.width, width) - x)

    def cut(self, pixels: np.ndarray, fill: float) -> np.ndarray:
        """Of (..., H, W), with `fill` past their edge."""
        inside = self.within(*pixels.shape[-2:])
        if inside == self:
            return pixels[..., *self.slices]
        padded = np.full((*pixels.shape[:-2], self.height, self.width), fill, pixels.dtype)
        padded[..., *inside._replace(y=inside.y - self.y, x=inside.x - self.x).slices] = pixels[..., *inside.slices]
        return padded


@dataclass(frozen=True, slots=True)
class Header:
    part: str
    height: int
    width: int
    dtype: str  # in the files
    channels: tuple[str, ...]  # empty strings where the file names none
    channels_by_origin: tuple[int, ...]
    nodata: float | None
    planes: tuple[tuple[str, int], ...]  # the axes whose every plane is a sample, with their lengths
    placement: Placement = UNSTATED


@contextmanager
def open_images(origins: Sequence[Origin], options: Options) -> Iterator[list["Image"]]:
    """The images that `origins` hold together: one, or one for each series."""
    with ExitStack() as stack:
        files = []
        for origin in origins:
            stack.enter_context(blaming(origin))  # stays entered, for failures on closing
            files.append([_Layer(origin, raster, options) for raster in stack.enter_context(origin.open())])
        files = [layers for layers in files if layers]
        require(len(set(map(len, files))) <= 1, "its channel files hold different numbers of series. List each alone.")
        yield [Image(layers, options) for layers in zip(*files, strict=True)]


class Image:
    """The channels of one or more files, on the grid of the finest."""

    def __init__(self, layers: Sequence["_Layer"], options: Options) -> None:
        self._layers = layers
        finest = max(layers, key=lambda layer: layer.size["Y"])
        for layer in layers:
            with blaming(layer.origin):
                layer.check_fits(finest, options.upsample)
        dtype = np.result_type(*(layer.raster.dtype for layer in layers))
        self.header = Header(
            part=finest.raster.part,
            height=finest.size["Y"],
            width=finest.size["X"],
            dtype="uint8" if dtype.kind == "b" else dtype.name,
            channels=tuple(name for layer in layers for name in layer.channels),
            channels_by_origin=tuple(len(layer.channels) for layer in layers),
            nodata=finest.nodata,
            planes=finest.planes,
            placement=finest.raster.placement,
        )
        _check_channel_count(len(self.header.channels))

    def read(self, plane: dict[str, int], window: Window) -> np.ndarray:
        """(C, h, w). `plane` gives a place along each of `header.planes`."""
        parts = []
        for layer in self._layers:
            with blaming(layer.origin):
                parts.append(layer.read_upsampled(plane, window, self.header.height // layer.size["Y"]))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class _Layer:
    """One raster whose axes are settled."""

    def __init__(self, origin: Origin, raster: Raster, options: Options) -> None:
        self.origin, self.raster = origin, raster
        self.axes = _settle_axes(raster, options.axes)
        self.size = dict.fromkeys(AXES, 1) | dict(zip(self.axes, raster.shape, strict=True))
        self.modes = options.reduce | {"N": "each"}
        self._check()
        count = self.size["C"] * self.size["S"]
        names = tuple(name.strip() for name in raster.channels)
        self.channels = names if len(names) == count else ("",) * count
        self.nodata = _representable(raster.nodata if options.nodata is None else options.nodata, raster.dtype)
        self.planes = tuple(
            (axis, self.size[axis]) for axis in STACKS if self.size[axis] > 1 and self.modes[axis] == "each"
        )

    def _check(self) -> None:
        require(self.raster.dtype.kind in "buif", f"it holds {self.raster.dtype} values. Save real numbers instead.")
        require(min(self.raster.shape) > 0, "it has no pixels. Save it again.")
        _check_channel_count(self.size["C"] * self.size["S"])
        require(
            self.size["Y"] * self.size["X"] <= limits.IMAGE_PIXELS,
            f"{self.size['Y']} x {self.size['X']} pixels are above the limit of {limits.IMAGE_PIXELS:,}. Cut it up.",
        )
        for axis, noun in STACKS.items():
            require(
                self.size[axis] == 1 or axis in self.modes,
                f"it has {self.size[axis]} {noun} along {axis}, which are not channels. Pass --reduce max, mean, "
                "middle or each (per axis: z=max,t=each).",
            )

    def check_fits(self, finest: "_Layer", upsample: bool) -> None:
        height, width = self.size["Y"], self.size["X"]
        factor = finest.size["Y"] // height if upsample else 1
        require(
            (height * factor, width * factor) == (finest.size["Y"], finest.size["X"]),
            f"it has {height} x {width} pixels and {finest.origin} has {finest.size['Y']} x {finest.size['X']}. "
            "Channels must have one size, or whole fractions of it with --upsample.",
        )
        require(
            self.planes == finest.planes, f"{finest.origin} has other numbers of slices or frames. Save them alike."
        )
        require(self.nodata == finest.nodata, f"{finest.origin} has another nodata value. Pass --nodata for both.")

    def read_upsampled(self, plane: dict[str, int], window: Window, factor: int) -> np.ndarray:
        """Each pixel repeated `factor` times each way, which invents no values and keeps nodata as it is."""
        if factor == 1:
            return self._read_reduced(plane, window)
        rows, columns = (np.arange(part.start, part.stop) // factor for part in window.slices)
        coarse = Window(*map(int, (rows[0], columns[0], rows[-1] - rows[0] + 1, columns[-1] - columns[0] + 1)))
        return self._read_reduced(plane, coarse).take(rows - coarse.y, axis=1).take(columns - coarse.x, axis=2)

    def _read_reduced(self, plane: dict[str, int], window: Window) -> np.ndarray:
        """Z is reduced within each frame, then T."""
        axis = next((axis for axis in "TZ" if self.size[axis] > 1 and axis not in plane), None)
        if axis is None:
            return self._read_plane(plane, window)
        if self.modes[axis] == "middle":
            return self._read_reduced(plane | {axis: self.size[axis] // 2}, window)
        planes = (self._read_reduced(plane | {axis: index}, window) for index in range(self.size[axis]))
        return _maximum(planes, self.nodata) if self.modes[axis] == "max" else _mean(planes, self.nodata)

    def _read_plane(self, plane: dict[str, int], window: Window) -> np.ndarray:
        chosen = {axis: slice(index, index + 1) for axis, index in plane.items()}
        chosen["Y"], chosen["X"] = window.slices
        selection = tuple(chosen.get(axis, slice(0, self.size[axis])) for axis in self.axes)
        order = sorted(range(len(self.axes)), key=lambda position: AXES.find(self.axes[position]))
        return self.raster.read(selection).transpose(order).reshape(len(self.channels), window.height, window.width)


def _settle_axes(raster: Raster, stated: str | None) -> str:
    """A letter for each stored axis, with `_` for one of length 1 that means nothing."""
    described = f"its shape is {' x '.join(map(str, raster.shape))}"
    require(len(raster.shape) >= 2, f"{described}, which is no image. Save it with a height and a width.")
    grey_picture = raster.axes == "YXS" and raster.shape[-1] == 1  # it has no third axis to name
    if stated and len(stated) == len(raster.shape) and not grey_picture:
        require(
            "S" not in raster.axes or stated[raster.axes.index("S")] not in "YX",
            f"{described} and it states its axes as {raster.axes.replace('S', 'C')}, against --axes {stated}. "
            "Leave --axes out, or correct it.",
        )
        return stated
    axes = "".join(
        axis if axis in "YX" or (size > 1 and axis in AXES) else "?" if size > 1 else "_"
        for axis, size in zip(raster.axes, raster.shape, strict=True)
    )
    long = len(axes) - axes.count("_")
    if stated and len(stated) == long:
        letters = iter(stated)
        return "".join(axis if axis == "_" else next(letters) for axis in axes)
    if "?" not in axes and all(axes.count(axis) == 1 for axis in set(axes) - {"_"} | set("YX")):
        return axes
    if long == 2 and not stated:
        return axes.replace("?", "Y", 1).replace("?", "X", 1)
    examples = {3: "CYX, YXC or ZYX", 4: "ZCYX, TCYX or NYXC"}.get(len(axes), "TZCYX")
    cause = f"--axes {stated} does not fit it" if stated else "the file does not say what these axes are"
    raise UserError(f"{described} and {cause}. Pass --axes with a letter for each, such as {examples}.")


def _check_channel_count(count: int) -> None:
    require(count <= limits.CHANNELS, f"{count} channels are above the limit of {limits.CHANNELS}. Check --axes.")


def _representable(nodata: float | None, dtype: np.dtype) -> float | None:
    """`nodata` as the pixels hold it, or None if none can. NaN and infinities are never valid anyway."""
    if nodata is None or not math.isfinite(nodata) or dtype.kind == "b":
        return None
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return float(dtype.type(nodata))
    return nodata if nodata == int(nodata) and np.iinfo(dtype).min <= nodata <= np.iinfo(dtype).max else None


def _maximum(planes: Iterable[np.ndarray], nodata: float | None) -> np.ndarray:
    def greater(best: np.ndarray, plane: np.ndarray) -> np.ndarray:
        return np.where(is_valid(plane, nodata) & ((plane > best) | ~is_valid(best, nodata)), plane, best)

    return functools.reduce(greater, planes)


def _mean(planes: Iterable[np.ndarray], nodata: float | None) -> np.ndarray:
    total = count = np.zeros(())
    for plane in planes:
        valid = is_valid(plane, nodata)
        total, count = total + np.where(valid, plane, 0), count + valid
    return np.where(count > 0, total / np.maximum(count, 1), np.nan if nodata is None else nodata)
