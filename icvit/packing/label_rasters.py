"""Label rasters, which give each pixel of an image a class. They are cut as their images are, and never resampled."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from icvit.data.shards import UNLABELLED, is_valid
from icvit.errors import UserError, require
from icvit.packing import limits
from icvit.packing.entries import Entry
from icvit.packing.options import Options
from icvit.packing.origins import Origin, blaming
from icvit.packing.placement import Placement
from icvit.packing.reader import Header, Window, open_images
from icvit.packing.survey import Survey, survey

EXAMINED_RASTERS, EXAMINED_SIDE, EXAMINED_VALUES = 32, 2048, 64  # to tell instance ids from classes
BINARY = "Pass --binary to learn all objects against the background, 0"


def with_raster_faults(entries: Sequence[Entry], found: Survey, options: Options, workers: int | None) -> list[Entry]:
    """Entries whose raster cannot be read, or does not lie on their image, get that as their `fault`."""
    distinct = dict.fromkeys(entry.raster for entry in entries)
    rasters = survey([Entry("", (raster,)) for raster in distinct if raster], raster_options(options), workers)

    def checked(entry: Entry) -> Entry:
        if not entry.raster or entry.fault or not found.headers.get(entry.origins):
            return entry
        if failure := rasters.failures.get((entry.raster,)):
            return replace(entry, fault=failure)
        try:
            with blaming(entry.raster):
                check_fits(entry, found.headers[entry.origins], rasters.headers[entry.raster,])
        except UserError as error:
            return replace(entry, fault=str(error))
        return entry

    return [checked(entry) for entry in entries]


def check_fits(entry: Entry, images: Sequence[Header], rasters: Sequence[Header]) -> None:
    name = entry.origins[0]
    require(
        not str(entry.raster).lower().endswith((".jpg", ".jpeg")),
        "JPEG changes the values at every edge. Save the label raster from its original, as a PNG or TIFF.",
    )
    require(len(images) == len(rasters), f"it has {len(rasters)} series and {name} has {len(images)}. Save them alike.")
    for image, raster in zip(images, rasters, strict=True):
        require(
            (raster.height, raster.width) == (image.height, image.width),
            f"this label raster has {raster.height} x {raster.width} pixels and {name} has {image.height} x "
            f"{image.width}. Labels are never interpolated: save it at the size of its image.",
        )
        require(
            raster.planes in ((), image.planes),
            f"its slices or frames are not those that are packed of {name}. Save one plane, or pass --reduce each.",
        )
        require(
            _on_one_grid(image, raster.placement),
            f"this label raster lies elsewhere on the ground than {name}. Check its row, or warp it to the grid of "
            "that image with nearest-neighbour resampling.",
        )


def _on_one_grid(image: Header, other: Placement) -> bool:
    """To within half a pixel, where both say where they lie."""
    own = image.placement
    if own.transform is None or other.transform is None:
        return True
    corners = np.array([[0, image.width, 0], [0, 0, image.height], [1, 1, 1]])
    apart = np.subtract(own.transform, other.transform).reshape(2, 3) @ corners
    codes = {crs for crs in (own.crs, other.crs) if crs and crs.startswith("EPSG:")}  # WKT has many spellings
    return len(codes) < 2 and bool(np.abs(apart).max() <= min(own.pixel_size or [0]) / 2)


def read_labels(raster: Origin, series: int, plane: dict[str, int], window: Window, options: Options) -> np.ndarray:
    """(h, w) int32: the raster's own values, or 0 and 1 under `--binary`, and -1 for unlabelled pixels."""
    with open_images([raster], raster_options(options)) as images:
        header = images[series].header
        pixels = images[series].read(plane if header.planes else {}, window)
        colours = pixels[: 1 if len(pixels) == 2 else 3]  # without alpha
        if options.binary and len(colours) == 3:
            colours = colours.max(axis=0, keepdims=True)
        require(
            len(pixels) <= 4 and (colours == colours[0]).all(),
            f"it has {len(pixels)} channels, and a label raster has one. Save a number for each class, not a colour.",
        )
        values = colours[0]
        labelled = is_valid(values, None if options.binary and header.nodata == 0 else header.nodata)
        if options.ignore is not None:
            labelled &= values != options.ignore
        values = np.where(labelled, values, 0)
        require(
            values.dtype.kind != "f" or (values == values.round()).all(),
            "it holds fractions, so it was interpolated or shows no classes. Save a whole number for each class.",
        )
        require(values.min() >= 0, f"it holds {values.min():g}. Pass that as --ignore, or number the classes from 0.")
        require(options.binary or values.max() < 2**31, f"{values.max():g} is too large for a class. {BINARY}.")
        return np.where(labelled, values != 0 if options.binary else values.astype(np.int32), np.int32(UNLABELLED))


def raster_options(options: Options) -> Options:
    axes = (options.axes or "").replace("C", "")
    return Options(axes=axes if len(axes) > 2 else None, reduce={"Z": "each", "T": "each"}, as_stored=True)


def pixels_by_value(labels: np.ndarray) -> dict[int, int]:
    """Of the labelled pixels."""
    starts = np.flatnonzero(np.diff(labels.ravel(), prepend=UNLABELLED - 1))  # runs are far fewer than pixels
    values, runs = np.unique(labels.ravel()[starts], return_inverse=True)
    counts = np.bincount(runs, np.diff(starts, append=labels.size)).astype(np.int64)
    return {value: count for value, count in zip(values.tolist(), counts.tolist(), strict=True) if value != UNLABELLED}


def check_class_count(values: Sequence[int], options: Options) -> None:
    require(
        len(values) <= limits.CLASSES,
        f"--target {options.target}: the rasters hold {len(values):,} values, above the limit of {limits.CLASSES:,} "
        f"classes. If these are instance ids: {BINARY}.",
    )
    require(
        len(values) > 1,
        f"--target {options.target}: the rasters' labelled pixels hold {f'only {values[0]}' if values else 'nothing'}, "
        "and a map needs two classes. Check --ignore. If 0 is both the background and the files' nodata value, pass "
        "--binary.",
    )


def check_not_instances(entries: Sequence[Entry], options: Options) -> None:
    """By the middle of a few rasters. An id marks one piece, and ids are many or are counted anew in each raster."""
    rasters = list(dict.fromkeys(entry.raster for entry in entries if entry.raster and not entry.fault))
    found, whole = {}, []
    for raster in rasters[:: len(rasters) // EXAMINED_RASTERS + 1]:
        try:
            labels = _middle(raster, options)
        except UserError:  # packing will report it among the others
            continue
        if values := [value for value in pixels_by_value(labels) if value]:
            found[raster] = values
            whole += [_is_one_piece(labels == value) for value in values[:: len(values) // EXAMINED_VALUES + 1]]
    if not found:
        return
    counts, distinct = {len(values) for values in found.values()}, len(set().union(*found.values()))
    counted = all(values[-1] == len(values) for values in found.values())
    many = max(counts) > 16 or distinct > 32 or (counted and max(counts) >= (5 if len(counts) > 2 else 8))
    fullest = max(found, key=lambda raster: len(found[raster]))
    require(
        distinct <= 255 and not (many and np.mean(whole) >= 0.9),
        f"{fullest} holds {len(found[fullest]):,} values that look like instance ids, one for each object, where "
        f"--target expects classes. {BINARY}. If each value is a class, pass --classes.",
    )


def _middle(raster: Origin, options: Options) -> np.ndarray:
    with open_images([raster], raster_options(options)) as images:
        header = images[0].header
    height, width = min(header.height, EXAMINED_SIDE), min(header.width, EXAMINED_SIDE)
    window = Window((header.height - height) // 2, (header.width - width) // 2, height, width)
    return read_labels(raster, 0, {axis: size // 2 for axis, size in header.planes}, window, options)


def _is_one_piece(mask: np.ndarray) -> bool:
    from scipy import ndimage  # slow to import

    rows = np.flatnonzero(mask.any(axis=1))
    return bool(ndimage.label(mask[rows[0] : rows[-1] + 1], np.ones((3, 3)))[1] == 1)
