"""Values that stand for missing pixels though no tag says so. One of them would ruin a channel's statistics."""

import re
import sys

import numpy as np

from icvit.errors import UserError

HUGE = 1e20  # no instrument measures as much
KNOWN_HUGE = (float(np.finfo("float32").max), sys.float_info.max, 9.969209968386869e36)  # the last is netCDF's
LOW = (-28672, -32767, -32768, -(2**31) + 1, -(2**31))  # beside -999, -9999 and so on; the first is MODIS's
HIGH = (9999, 32767, 65535, 99999, 2**31 - 1, 2**32 - 1)
LEAST_SHARE = 0.01  # of the pixels, for a value that could also be saturation or darkness


def without_fills(pixels: np.ndarray, nodata: float | None, on_a_map: bool, ask: bool) -> np.ndarray:
    """(C, h, w) with NaN for huge fills. If `ask`, values that only may be fills are refused."""
    if pixels.itemsize == 1:
        return pixels
    if pixels.dtype.kind != "u":
        low = float(np.fmin.reduce(pixels, axis=None))
        if pixels.dtype.kind == "f":
            for extreme in (low, float(np.fmax.reduce(pixels, axis=None))):
                if extreme != nodata and _is_huge_fill(pixels, extreme):
                    return without_fills(np.where(pixels == extreme, np.nan, pixels), nodata, on_a_map, ask)
        if ask and low != nodata and _is_low_fill(pixels, low):
            raise _refusal(low)
    if ask and nodata is None:
        corners = pixels[:, :: pixels.shape[1] - 1 or 1, :: pixels.shape[2] - 1 or 1]
        if (high := (pixels if on_a_map else corners).max().item()) in HIGH and _is_high_fill(pixels, high):
            raise _refusal(high)
        if on_a_map and not corners.any(axis=0).all() and _is_zero_fill(pixels):
            raise _refusal(0)
    return pixels


def _is_huge_fill(pixels: np.ndarray, value: float) -> bool:
    return HUGE <= abs(value) < np.inf and (abs(value) in KNOWN_HUGE or (pixels == value).sum() > 1)


def _is_low_fill(pixels: np.ndarray, value: float) -> bool:
    """A customary one, with nothing near it."""
    customary = value <= -999 and (value in LOW or re.fullmatch(r"-9+(\.9+)?", f"{value:.7g}"))
    return bool(customary) and not ((pixels > value) & (pixels < 0.9 * value)).any()


def _is_high_fill(pixels: np.ndarray, value: float) -> bool:
    """Saturated pixels have bright neighbours, and a binary mask has one other value."""
    rest = pixels[pixels < value]
    return _is_a_region(pixels == value) and rest.size > 0 and rest.min() < rest.max() < value / 2


def _is_zero_fill(pixels: np.ndarray) -> bool:
    """The ground outside a satellite's swath. Counts and densities fade into their zeros, and reflectances do not."""
    rest = np.abs(pixels, dtype="float64").max(axis=0)
    rest = rest[rest > 0]
    if not (rest.size and _is_a_region(np.asarray(~pixels.any(axis=0)))):
        return False
    faint = np.quantile(rest, 0.001)
    return faint > np.median(rest) / 20 and (faint > 16 or rest.max() < 1)


def _is_a_region(where: np.ndarray) -> bool:
    """And not scattered pixels."""
    beside, below = (where[..., 1:] & where[..., :-1]).sum(), (where[..., 1:, :] & where[..., :-1, :]).sum()
    return where.mean() >= LEAST_SHARE and max(beside, below) >= 0.6 * where.sum()


def _refusal(value: float) -> UserError:
    return UserError(
        f"it holds {value:.10g} far from its other values, which looks like a fill for missing pixels that no tag "
        f"declares. Pass --nodata {value:.10g}, or --as-stored if these are measurements."
    )
