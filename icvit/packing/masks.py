"""Masks that give each object of a field an id, as Cellpose, CellProfiler and StarDist save them. 0 is no object."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from icvit.data.shards import is_valid
from icvit.errors import require
from icvit.packing.entries import Entry
from icvit.packing.label_rasters import check_fits, raster_options
from icvit.packing.options import Options
from icvit.packing.origins import Origin, blaming
from icvit.packing.reader import Image, Window, open_images

PIXELS_AT_A_TIME = 2**24
FEW_VALUES = 3  # as a mask of background, inside and outline has
# A segmenter may leave an object some stray pixels. Beside a clump of touching cells, a whole cell is small too.
SPECK_SHARE, SPECK_PIXELS = 0.1, 50


class Objects(NamedTuple):
    ids: np.ndarray
    y: np.ndarray  # of the centroid
    x: np.ndarray
    areas: np.ndarray  # in pixels
    height: int  # of the field
    width: int


def measure(field: Entry, options: Options) -> Objects:
    """Reads the field's mask, and only the header of its image."""
    assert field.mask
    with open_images(field.origins, options) as images:
        headers = [image.header for image in images]
    with blaming(field.mask):
        pickled = str(field.mask).endswith("_seg.npy")
        require(not pickled, "it is Cellpose's pickle. Save its masks with --save_png or --save_tif.")
    with blaming(field.mask), open_images([field.mask], raster_options(options)) as masks:
        mask, *others = masks
        require(not (others or mask.header.planes), "it has several planes or series. Save a 2D mask for each field.")
        check_fits(replace(field, target=field.mask), headers, [mask.header])
        height, width = mask.header.height, mask.header.width
        step, parts = max(PIXELS_AT_A_TIME // width, 1), []
        for top in range(0, height, step):
            strip = _ids(mask, Window(top, 0, min(step, height - top), width))
            parts.append(_runs(strip, top))
            if not any(len(ids) for ids, *_ in parts[:-1]):
                _check_not_binary(strip, np.unique(parts[-1][0]), whole=len(strip) == height)
    values, rows, middles, lengths = map(np.concatenate, zip(*parts, strict=True))
    ids, owners = np.unique(values, return_inverse=True)
    areas = np.bincount(owners, lengths)
    y, x = (np.bincount(owners, places * lengths) / areas for places in (rows, middles))
    return Objects(ids, y, x, areas.astype(np.int64), height, width)


def read_ids(mask: Origin, window: Window, options: Options) -> np.ndarray:
    with open_images([mask], raster_options(options)) as (image,):
        return _ids(image, window)


def blanked(planes: np.ndarray, ids: np.ndarray, entry: Entry, blank: str, fill: float) -> np.ndarray:
    """(C, h, w) with `fill` where `ids` (h, w) shows the entry's `neighbours`, or anything `outside` it."""
    hidden = (ids != int(entry.columns["object"])) & ((ids != 0) | (blank == "outside"))
    return np.where(hidden, planes.dtype.type(fill), planes)


def _ids(mask: Image, window: Window) -> np.ndarray:
    pixels = mask.read({}, window)
    require(
        len(pixels) == 1 or (len(pixels) in (3, 4) and (pixels[:3] == pixels[0]).all()),
        f"it has {len(pixels)} channels, and a mask has one. Save the objects' numbers, not a picture in colours.",
    )
    ids = np.where(is_valid(pixels[0], mask.header.nodata), pixels[0], 0)
    require(
        ids.min() >= 0 and (ids.dtype.kind != "f" or (ids == ids.round()).all()),
        "it holds fractions or negative values. Save a whole number for each object, and 0 for the background.",
    )
    return ids.astype(np.int64) if ids.dtype.kind in "bf" else ids


def _runs(ids: np.ndarray, top: int) -> tuple[np.ndarray, ...]:
    """The id, row, middle and length of each run of an object's pixels. These are far fewer than the pixels."""
    begins = np.ones(ids.shape, bool)
    begins[:, 1:] = ids[:, 1:] != ids[:, :-1]
    starts = np.flatnonzero(begins)
    values, lengths = ids.ravel()[starts], np.diff(starts, append=ids.size)
    rows, columns = np.divmod(starts, ids.shape[1])
    return tuple(each[values != 0] for each in (values, top + rows, columns + (lengths - 1) / 2, lengths))


def _check_not_binary(ids: np.ndarray, values: np.ndarray, whole: bool) -> None:
    """A field may well hold one or two objects, but then they are not in many pieces."""
    if not 0 < len(values) <= FEW_VALUES:
        return
    from scipy import ndimage  # slow to import

    sizes = (np.bincount(ndimage.label(ids == value, np.ones((3, 3)))[0].ravel())[1:] for value in values)
    pieces = sum(int(np.sum(each >= min(SPECK_SHARE * each.max(), SPECK_PIXELS))) for each in sizes)
    white = whole and values.tolist() in ([255], [65535])
    require(
        pieces < 2 * len(values) and not white,
        f"it is a binary mask or one of classes: it holds only {' and '.join(map(str, values))}, in {pieces:,} "
        "pieces, so its objects cannot be told apart. Save a label image, with a number for each object.",
    )
