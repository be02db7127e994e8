"""Values that stand for missing pixels though no tag says so. One of them would ruin a channel's statistics."""

import math
import re
import sys

import numpy as np

from icvit.data.shards import is_valid
from icvit.errors import UserError

HUGE = 1e20  # no instrument measures as much
KNOWN_HUGE = (float(np.finfo("float32").max), sys.float_info.max, 9.969209968386869e36)  # the last is netCDF's
LOW = (-28672, -32767, -32768, -(2**31) + 1, -(2**31))  # beside -999, -9999 and so on; the first is MODIS's
HIGH = (9999, 32767, 65535, 99999, 2**31 - 1, 2**32 - 1)
LEAST_SHARE = 0.01  # of the pixels, for a value that could also be saturation or darkness
FAR = 20  # times any other value, for one that is not customary
MANY_LEVELS = 32  # more than a map of classes has


def without_fills(pixels: np.ndarray, nodata: float | None, on_a_map: bool, ask: bool) -> np.ndarray:
    """(C, h, w) with NaN for huge fills. If `ask`, values that only may be fills are refused."""
    kind, wide = pixels.dtype.kind, pixels.itemsize > 1
    if kind == "b" or not (wide or on_a_map):
        return pixels
    low, high = _extreme(np.fmin, pixels, nodata) if kind != "u" else 0, None
    if kind == "f":
        high = _extreme(np.fmax, pixels, nodata)
        for extreme in (low, high):
            if _is_huge_fill(pixels, extreme):
                return without_fills(np.where(pixels == extreme, np.nan, pixels), nodata, on_a_map, ask)
    if ask and _is_low_fill(pixels, low):
        raise _refusal(low, nodata)
    if ask and nodata is None:
        corners = pixels[:, :: pixels.shape[1] - 1 or 1, :: pixels.shape[2] - 1 or 1]
        high = (pixels if on_a_map and wide else corners).max().item() if high is None else high
        if _is_high_fill(pixels, high):
            raise _refusal(high, nodata)
        if on_a_map and not corners.any(axis=0).all() and _is_zero_fill(pixels):
            raise _refusal(0, nodata)
    return pixels


def _extreme(choose: np.ufunc, pixels: np.ndarray, nodata: float | None) -> float:
    """Of the values that are not known to be missing, or 0 without any."""
    value = float(choose.reduce(pixels, axis=None))
    if math.isfinite(value) and value != nodata:
        return value
    rest = pixels[is_valid(pixels, nodata)]
    return float(choose.reduce(rest)) if rest.size else 0


def _is_huge_fill(pixels: np.ndarray, value: float) -> bool:
    return abs(value) >= HUGE and (abs(value) in KNOWN_HUGE or (pixels == value).sum() > 1)


def _is_low_fill(pixels: np.ndarray, value: float) -> bool:
    """A customary one with nothing near it, or an area of any other far below the rest."""
    if value > -999:
        return False
    customary = value in LOW or re.fullmatch(r"-9+(\.9+)?", f"{value:.7g}")
    if not (customary or is_a_region(pixels == value)):
        return False
    return not ((pixels > value) & (pixels < value * (0.9 if customary else 1 / FAR))).any()


def _is_high_fill(pixels: np.ndarray, value: float) -> bool:
    """Saturated pixels have bright neighbours, and a binary mask has one other value."""
    if value < min(HIGH) or not is_a_region(pixels == value):
        return False
    rest = pixels[pixels < value]
    return rest.size > 0 and rest.min() < rest.max() < value / (2 if value in HIGH else FAR)


def _is_zero_fill(pixels: np.ndarray) -> bool:
    """The ground outside a satellite's swath. Counts and densities fade into their zeros, and reflectances do not."""
    rest = np.abs(pixels, dtype="float64").max(axis=0)
    rest = rest[rest > 0]
    if not (rest.size and is_a_region(np.asarray(~pixels.any(axis=0)))):
        return False
    if pixels.itemsize == 1 and len(np.unique(rest)) < MANY_LEVELS:
        return False
    faint = np.quantile(rest, 0.001)
    return faint > np.median(rest) / 20 and (faint > 16 or rest.max() < 1)


def is_a_region(where: np.ndarray) -> bool:
    """And not scattered pixels."""
    beside, below = (where[..., 1:] & where[..., :-1]).sum(), (where[..., 1:, :] & where[..., :-1, :]).sum()
    return where.mean() >= LEAST_SHARE and max(beside, below) >= 0.6 * where.sum()


def _refusal(value: float, nodata: float | None) -> UserError:
    remedy = f"Pass --nodata {value:.10g}"
    if nodata is not None:
        remedy = f"Its nodata value is {nodata:.10g}, and it can have only one. Save it with that for both"
    return UserError(
        f"it holds {value:.10g} far from its other values, which looks like a fill for missing pixels that no tag "
        f"declares. {remedy}, or {'' if nodata is None else 'pass '}--as-stored if these are measurements."
    )
