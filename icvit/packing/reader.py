"""Reading files as `(C, H, W)` with channel names."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, overload

import numpy as np

from icvit.data.shards import is_valid
from icvit.errors import UserError, require
from icvit.packing import limits
from icvit.packing.fills import without_fills
from icvit.packing.meaning import Meaning
from icvit.packing.options import Options
from icvit.packing.origins import Origin, blaming
from icvit.packing.parts import Stack
from icvit.packing.placement import UNSTATED, Placement
from icvit.packing.readers.base import Coding, Raster, Selection

READING_VERSION = 3  # rises when a file comes to be read otherwise, so that the cache packs it again
AXES = "NTZCSYX"
STACKS = {"N": "images", "T": "frames", "Z": "slices"}
WHOLE_ALPHA_PIXELS, ALPHA_WINDOW = 2**20, 64  # of a larger image, nine windows are looked at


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
    dtype: str  # in the files, or a float where they state a scale
    channels: tuple[str, ...]  # empty strings where the file names none
    channels_by_origin: tuple[int, ...]
    nodata: float | None
    planes: tuple[tuple[str, int], ...]  # the axes whose every plane is a sample, with their lengths
    placement: Placement = UNSTATED
    floats: str | None = None  # the type that `read` gives where a mask, a scale or an offset needs floats
    colours: str = ""  # what the numbers code, if not intensities or red, green and blue
    begins_in: str = ""  # the image's first file, where that is not among its origins
    conversions: tuple[str, ...] = ()  # what makes its channels other than the stored numbers


@contextmanager
def open_images(origins: Sequence[Origin], options: Options) -> Iterator[Sequence["Image"]]:
    """The images that `origins` hold together: one, or one for each series."""
    with ExitStack() as stack:
        files = []
        for origin in origins:
            stack.enter_context(blaming(origin))  # stays entered, for failures on closing
            if rasters := stack.enter_context(origin.open()):
                files.append((origin, rasters))
        files = [file for file in files if not file[1][0].begins_in] or files[:1]  # each of a set gives all channels
        counts = {len(rasters) for _, rasters in files}
        require(len(counts) <= 1, "its channel files hold different numbers of series. List each alone.")
        yield _Images(files, options)


@dataclass
class _Images(Sequence["Image"]):
    """Each is made when it is asked for, as a plate's file is opened again for each of its fields."""

    files: list[tuple[Origin, list[Raster]]]
    options: Options

    def __len__(self) -> int:
        return len(self.files[0][1]) if self.files else 0

    def __iter__(self) -> Iterator["Image"]:
        return map(self.__getitem__, range(len(self)))

    @overload
    def __getitem__(self, series: int) -> "Image": ...
    @overload
    def __getitem__(self, series: slice) -> list["Image"]: ...
    def __getitem__(self, series: int | slice) -> "Image | list[Image]":
        if isinstance(series, slice):
            return [self[number] for number in range(len(self))[series]]
        layers = []
        for origin, rasters in self.files:
            with blaming(origin):
                layers.append(_Layer(origin, rasters[series], self.options))
        return Image(layers, self.options)


class Image:
    """The channels of one or more files, on the grid of the finest."""

    def __init__(self, layers: Sequence["_Layer"], options: Options) -> None:
        self._layers = layers
        finest = max(layers, key=lambda layer: layer.size["Y"])
        floats = any(layer.meaning.needs_floats or layer.nodata != finest.nodata for layer in layers)
        for layer in layers:
            layer.floats = floats
            with blaming(layer.origin):
                layer.check_fits(finest, options.upsample)
        dtype = np.result_type(*(layer.raster.dtype for layer in layers))
        wide = np.result_type(*(np.result_type(layer.raster.dtype, "float32") for layer in layers)) if floats else dtype
        dtype = wide if any(layer.meaning.scaled for layer in layers) else dtype
        self.header = Header(
            part=finest.raster.part,
            height=finest.size["Y"],
            width=finest.size["X"],
            dtype="uint8" if dtype.kind == "b" else dtype.name,
            channels=tuple(name for layer in layers for name in layer.channels),
            channels_by_origin=tuple(len(layer.channels) for layer in layers),
            nodata=None if floats else finest.nodata,
            planes=finest.planes,
            placement=finest.raster.placement,
            floats=wide.name if floats else None,
            colours=" and ".join(sorted({layer.meaning.colours for layer in layers} - {""})),
            begins_in=finest.raster.begins_in,
            conversions=tuple(sorted({name for layer in layers for name in layer.meaning.conversions})),
        )
        _check_channel_count(len(self.header.channels))

    def read(self, plane: dict[str, int], window: Window) -> np.ndarray:
        """(C, h, w). `plane` gives a place along each of `header.planes`."""
        parts = []
        for layer in self._layers:
            with blaming(layer.origin):
                parts.append(layer.read_upsampled(plane, window, -(-self.header.height // layer.size["Y"])))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class _Layer:
    """One raster whose axes are settled."""

    def __init__(self, origin: Origin, raster: Raster, options: Options) -> None:
        self.origin, self.raster, self.options = origin, raster, options
        self.axes = _settle_axes(raster, options.axes)
        self.size = dict.fromkeys(AXES, 1) | dict(zip(self.axes, raster.shape, strict=True))
        self.modes = options.reduce | {"N": "each"}
        self._check()
        count = self.size["C"] * self.size["S"]
        nodata = _representable(raster.nodata if options.nodata is None else options.nodata, raster.dtype)
        self.meaning = Meaning(raster, Coding() if options.as_stored else raster.coding, count, nodata)
        self.nodata, self.floats = self.meaning.nodata, False
        if self.meaning.coding.alpha and self.size["C"] == 1 and count > 1 and len(options.channels) != count:
            self.meaning.look_at_alpha(*self._some_windows())
        names = tuple(name.strip() for name in raster.channels)
        if self.size["S"] > 1 and len(names) == self.size["C"] > 1:  # channels in colour
            names = tuple(name and f"{name}_{sample}" for name in names for sample in range(self.size["S"]))
        self.channels = (names if len(names) == count else ("",) * count)[: self.meaning.channels]
        self.planes = tuple(
            (axis, self.size[axis]) for axis in STACKS if self.size[axis] > 1 and self.modes[axis] == "each"
        )

    def _some_windows(self) -> tuple[list[np.ndarray], bool]:
        """Of the first plane as it is stored, and whether they are all that there is."""
        height, width, plane = self.size["Y"], self.size["X"], dict.fromkeys(STACKS, 0)
        windows, small = [Window(0, 0, height, width)], height * width <= WHOLE_ALPHA_PIXELS
        if not small:
            centres = ((height * y // 4, width * x // 4) for y in (1, 2, 3) for x in (1, 2, 3))
            windows = [Window.around(centre, ALPHA_WINDOW).within(height, width) for centre in centres]
        pixels = [self._by_channel(self.raster.read(self._selection(plane, window))) for window in windows]
        return pixels, small and all(self.size[axis] == 1 for axis in STACKS)

    def _check(self) -> None:
        require(self.raster.dtype.kind in "buif", f"it holds {self.raster.dtype} values. Save real numbers instead.")
        require(min(self.raster.shape) > 0, "it has no pixels. Save it again.")
        _check_channel_count(self.size["C"] * self.size["S"])
        require(
            self.size["Y"] * self.size["X"] <= limits.IMAGE_PIXELS,
            f"{self.size['Y']} x {self.size['X']} pixels are above the limit of {limits.IMAGE_PIXELS:,}. Cut it up.",
        )
        apart = " If each file is an image of its own, pass --pattern none." * isinstance(self.origin, Stack)
        for axis, noun in STACKS.items():
            require(
                self.size[axis] == 1 or axis in self.modes,
                f"it has {self.size[axis]} {noun} along {axis}, which are not channels. Pass --reduce max, mean, "
                f"middle or each (per axis: z=max,t=each).{apart}",
            )

    def check_fits(self, finest: "_Layer", upsample: bool) -> None:
        height, width = self.size["Y"], self.size["X"]
        factor = -(-finest.size["Y"] // height) if upsample else 1
        excess = height * factor - finest.size["Y"], width * factor - finest.size["X"]
        require(
            excess == (0, 0) or (factor == 2 and excess == (1, 1)),  # Landsat's finer band shares the pixels' centres
            f"it has {height} x {width} pixels and {finest.origin} has {finest.size['Y']} x {finest.size['X']}. "
            "Channels must have one size, or whole fractions of it with --upsample.",
        )
        require(
            self.planes == finest.planes, f"{finest.origin} has other numbers of slices or frames. Save them alike."
        )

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
        return (_maximum if self.modes[axis] == "max" else _mean)(planes, None if self.floats else self.nodata)

    def _read_plane(self, plane: dict[str, int], window: Window) -> np.ndarray:
        raster, selection = self.raster, self._selection(plane, window)
        if raster.check and self.options.nodata is None and not self.options.as_stored:
            raster.check(selection)
        stored = raster.read(selection)
        pixels = self._by_channel(stored)
        valid = self._by_channel(np.broadcast_to(raster.valid(selection), stored.shape)) if raster.valid else None
        if not self.options.as_stored:
            nodata, on_a_map = self.meaning.stored_nodata, raster.placement.transform is not None
            ask = not self.meaning.masked and (self.options.nodata is None or nodata is not None)
            pixels = without_fills(pixels, nodata, on_a_map, ask)
        return self.meaning.apply(pixels, valid, self.floats)

    def _selection(self, plane: dict[str, int], window: Window) -> Selection:
        chosen = {axis: slice(index, index + 1) for axis, index in plane.items()}
        chosen["Y"], chosen["X"] = window.slices
        return tuple(chosen.get(axis, slice(0, self.size[axis])) for axis in self.axes)

    def _by_channel(self, stored: np.ndarray) -> np.ndarray:
        order = sorted(range(len(self.axes)), key=lambda position: AXES.find(self.axes[position]))
        return stored.transpose(order).reshape(-1, *(stored.shape[self.axes.index(axis)] for axis in "YX"))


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
