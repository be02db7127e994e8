"""From stored values to what a model sees: planes in float32 and, beside them, how bright each was."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from icvit.data.shards import Channel

# levels: centre each plane and bring it to a normal contrast; its brightness goes to the model as numbers.
# dataset: z-score by the channel's statistics. per-image: by the plane's own. exposure: as dataset, after multiplying
# the plane to the channel's root mean square, which takes out the lamp and the gain but keeps the contrast.
Normalization = Literal["levels", "exposure", "dataset", "per-image"]

LEVELS = 4  # of a plane: its mean, its centre's mean, their ratio, and its standard deviation
CENTRE = 4  # the centre is this many times smaller a side: a crop has its object there, among neighbours
LEAST_CONTRAST = 0.25  # of a scaled plane that is not flat
HOT_ROWS = 4  # a value that so many rows in a run reach is no hot pixel; scattered rows need one more in 32
TOWERING = 10  # lone pixels so many times as bright as any structure are hot, however many they are
INFLATED_STD = 25  # stands in for a deviation that hot pixels gave; levels then resolve a quarter of a count
ROUNDING = 1e-5  # of a mean in float32; a smaller deviation is none
LEAST_SQUARES = 1e-20  # a smaller sum has lost digits in float32


class Scaled(NamedTuple):
    """How the C planes of an image were scaled."""

    zeros: np.ndarray  # (C,): where a stored 0 now lies
    gains: np.ndarray  # (C,): what a stored unit now measures
    levels: np.ndarray  # (C, LEVELS), or (C, 0) for a scaling that has none


def level_count(normalize: Normalization) -> int:
    return LEVELS if normalize == "levels" else 0


def statistics_for(normalize: Normalization, channels: Sequence[Channel]) -> Sequence[Channel] | None:
    """What `standardize` takes for the channels of a training source."""
    return None if normalize == "per-image" else channels


def standardize(planes: np.ndarray, channels: Sequence[Channel] | None, normalize: Normalization = "dataset") -> Scaled:
    """Scale float32 (C, H, W) in place, by the channels' statistics or, with None, by each plane's own.

    Nodata, NaN and infinity become 0, the mean.
    """
    if normalize == "levels":
        means, stds, levels = _split_off_levels(planes, channels)
    else:
        exposure = normalize == "exposure"
        found = [_z_score(plane, channels[n] if channels else None, exposure) for n, plane in enumerate(planes)]
        means, stds = np.array(found).T
        levels = np.empty((len(planes), 0))
    return Scaled(*(values.astype(np.float32) for values in (-means / stds, 1 / stds, levels)))


def _z_score(plane: np.ndarray, channel: Channel | None, equal_exposure: bool) -> tuple[float, float]:
    """Returns what was subtracted, and the divisor."""
    # One quick pass measures an ordinary plane, and shows that it has no missing pixel.
    squares = float(np.einsum("ij,ij->i", plane, plane).sum(dtype=np.float64))
    valid = None if LEAST_SQUARES < squares < math.inf else np.isfinite(plane)
    values = plane.ravel() if valid is None else plane[valid]
    if channel is None:
        mean = float(values.mean(dtype=np.float64)) if len(values) else 0.0
        std = _root_mean_square(np.subtract(values, mean, dtype=np.float64)) or 1.0
    else:
        mean, std = channel.mean, channel.std or 1.0  # it is 0 for a constant channel
        if equal_exposure and (usual := math.hypot(mean, channel.std)):
            own = math.sqrt(squares / plane.size) if valid is None else _root_mean_square(values)
            if own:
                mean, std = mean * own / usual, std * own / usual
    plane -= mean
    plane /= std
    if valid is not None:
        plane[~valid] = 0
    return mean, std


def _root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(np.einsum("i,i", values, values, dtype=np.float64) / max(1, len(values)))


def _split_off_levels(planes: np.ndarray, channels: Sequence[Channel] | None) -> tuple[np.ndarray, ...]:
    """Returns what was subtracted (C,), the divisors (C,) and the levels.

    A plane is scaled by its own pixels alone, because hot pixels in other images inflate a channel's statistics.
    """
    means, missing = _sums(planes) / planes[0].size, None
    if not np.isfinite(means).all():
        missing = ~np.isfinite(planes)
        planes[missing] = np.nan
    if _clip_hot_pixels(planes) | _clip_cold_pixels(planes) or missing is not None:
        means = _means(planes, missing)
    means = means.astype(np.float32)
    planes -= means[:, None, None]
    if missing is not None:
        planes[missing] = 0
    stds = np.sqrt(_squares(planes) / _counts(planes, missing))
    centre = np.s_[:, _centre(planes.shape[1]), _centre(planes.shape[2])]
    central = means + _means(planes[centre], None if missing is None else missing[centre])
    # Half way, in logarithms, between the deviation and the root mean square: a smooth plane stays the smoother one.
    divisors = np.minimum(np.sqrt(stds * np.hypot(means, stds)), stds / LEAST_CONTRAST)
    flat = stds <= ROUNDING * abs(means) + np.finfo(np.float32).tiny
    divisors = np.where(flat, np.maximum(abs(means), 1), divisors)
    planes *= (1 / divisors).astype(np.float32)[:, None, None]
    usual = np.array([_usual(c) for c in channels]).T if channels else (means, stds, means - 3 * stds)
    levels = _levels(means, central, stds, *usual)
    if missing is not None:
        levels[missing.all(axis=(1, 2))] = 0
    return means, divisors, levels


def _usual(channel: Channel) -> tuple[float, float, float]:
    """Its mean, deviation and least value. Where rare pixels near the greatest value make up most of the mean, they
    are likely hot, and the first two are scaled down so that low counts still differ in level."""
    mean, std = channel.mean, channel.std
    inflated = channel.min >= 0 and channel.max > 3 * std and std**2 > mean * channel.max / 2
    shrink = max(std / INFLATED_STD, 1) if inflated else 1
    return mean / shrink, std / shrink, channel.min


def _levels(
    means: np.ndarray, central: np.ndarray, stds: np.ndarray, mean: np.ndarray, std: np.ndarray, least: np.ndarray
) -> np.ndarray:
    """(C, LEVELS): logarithms of the ratio of the planes' figures to their channels' `mean` and `std`.

    asinh is a logarithm that turns linear near 0, here below a hundredth of the channel's values or within the noise
    that takes them below 0. So it also holds for empty planes and signed values.
    """
    usual = np.clip(mean, -3 * std, 3 * std)  # the rest is an offset, such as a camera's, which would hide all ratios
    unit = np.maximum(np.hypot(usual, std) / 100, np.minimum(-least / 10, std))  # the least may be an outlier
    unit = np.where(std > 0, unit, np.inf)  # a constant channel has no scale
    whole, centre = np.arcsinh((np.stack([means, central]) - (mean - usual)) / unit) - np.arcsinh(usual / unit)
    return np.column_stack([whole, centre, centre - whole, np.arcsinh(stds / unit) - np.arcsinh(std / unit)])


def _clip_hot_pixels(planes: np.ndarray) -> bool:
    """Clip lone pixels that stand further above a plane's brightest structure than that does above its darkest row.

    A structure is two pixels side by side, or a value that several rows in a run reach. Scattered rows count too, as
    in sparse counts, unless they tower over those. Pixels that tower become as the darkest row.
    Returns whether any were clipped.
    """
    peaks = np.fmax.reduce(planes, axis=2)  # (C, H)
    darkest = np.fmin.reduce(peaks, axis=1)
    peaks, height = np.fmax(peaks, darkest[:, None]), planes.shape[1]  # a row may be all missing
    run = min(HOT_ROWS, height)
    joined = np.min([peaks[:, n : height - run + 1 + n] for n in range(run)], axis=0).max(axis=1)
    scattered = np.sort(peaks)[:, -min(HOT_ROWS + height // 32, height)]
    floors = np.where(scattered > TOWERING * joined, joined, np.fmax(joined, scattered))
    plane, row = np.nonzero(peaks > floors[:, None])  # only these rows can hold a brighter pair, or a hot pixel
    rows = planes[plane, row]
    np.fmax.at(joined, plane, np.fmax.reduce(np.minimum(rows[:, 1:], rows[:, :-1]), axis=1, initial=-np.inf))
    towers = (joined > 0) & (scattered > TOWERING * joined)
    top, darkest = np.where(towers, joined, np.fmax(joined, scattered))[plane, None], darkest[plane, None]
    hot = rows > 2 * top - darkest
    planes[plane, row] = np.where(hot, np.where(rows > TOWERING * abs(top), darkest, 2 * top - darkest), rows)
    return bool(hot.any())


def _clip_cold_pixels(planes: np.ndarray) -> bool:
    """The same upside down, in planes that have negative values."""
    signed = np.flatnonzero(np.fmin.reduce(planes, axis=(1, 2)) < 0)
    negated = -planes[signed]
    if clipped := len(signed) > 0 and _clip_hot_pixels(negated):
        planes[signed] = -negated
    return clipped


def _centre(side: int) -> slice:
    margin = (side - max(1, side // CENTRE)) // 2
    return slice(margin, side - margin)


def _means(planes: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
    return _sums(planes if missing is None else np.where(missing, 0, planes)) / _counts(planes, missing)


def _counts(planes: np.ndarray, missing: np.ndarray | None) -> np.ndarray | int:
    return planes[0].size if missing is None else np.maximum(planes[0].size - missing.sum(axis=(1, 2)), 1)


def _sums(planes: np.ndarray) -> np.ndarray:
    """Rows in float32, which is several times as fast, and their totals in float64."""
    with np.errstate(invalid="ignore"):  # infinities of both signs
        return np.einsum("chw->ch", planes).sum(axis=1, dtype=np.float64)


def _squares(planes: np.ndarray) -> np.ndarray:
    squares = np.einsum("chw,chw->ch", planes, planes).sum(axis=1, dtype=np.float64)
    if (lost := ~((squares > LEAST_SQUARES) & (squares < math.inf))).any():
        squares[lost] = np.einsum("chw,chw->c", planes[lost], planes[lost], dtype=np.float64)
    return squares
