"""The user's choices about packing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from icvit.errors import UserError, require, suggest

SPLITS = ("train", "val", "test")
REDUCTIONS = ("max", "mean", "middle", "each")
BLANKS = ("neighbours", "outside")


@dataclass(frozen=True)
class Options:
    """Whatever changes the samples made from a listing. All images of a shard folder are packed with the same."""

    channels: list[str] = field(default_factory=list)
    axes: str | None = None
    reduce: dict[str, str] = field(default_factory=dict)  # by axis, Z or T
    tile: int | None = None
    crop: int | None = None
    nodata: float | None = None
    upsample: bool = False
    split: list[float] = field(default_factory=list)  # shares of train, val and test
    seed: int = 0
    target: str | None = None  # a column
    ignore: float | None = None  # the target's value for "not known"
    binary: bool = False  # every value of a label raster but 0 is one class
    objects: str | None = None  # a column of masks
    blank: str | None = None  # what of an object's crop is hidden
    as_stored: bool = False  # no scale, offset, polarity, colour space, alpha or fill is looked at

    def __post_init__(self) -> None:
        require(
            all(self.channels) and len(set(self.channels)) == len(self.channels),
            f"--channels {','.join(self.channels)} has an empty or repeated name. Name each channel once.",
        )
        letters = set(self.axes or "YX")
        require(
            set("YX") <= letters <= set("NTZCYX") and len(letters) == len(self.axes or "YX"),
            f"--axes {self.axes} is not an order of axes. Use Y, X and any of C, Z, T and N once each, as in ZCYX.",
        )
        require(not (self.tile and self.crop), "--tile and --crop cut images in different ways. Give one of them.")
        require(
            self.target or (self.ignore is None and not self.binary),
            "--ignore and --binary say how to read a target. Name its column with --target.",
        )
        require(self.crop or not self.objects, "--objects needs the side of each crop, such as --crop 64.")
        require(self.objects or not self.blank, "--blank needs masks. Name their column with --objects.")
        require(self.blank in (None, *BLANKS), f"--blank {self.blank} is not known. {suggest(str(self.blank), BLANKS)}")
        require(math.isfinite(self.ignore or 0), "--ignore takes a finite number. NaN is always unlabelled.")
        require(not (self.binary and self.ignore == 0), "--binary takes 0 as the background. Leave --ignore 0 out.")
        for option, value, least in (("tile", self.tile, 1), ("crop", self.crop, 1), ("seed", self.seed, 0)):
            require(value is None or value >= least, f"--{option} must be at least {least}, not {value}.")


def parse_channels(typed: str | Sequence[str] | None) -> list[str]:
    return [name.strip() for name in (typed.split(",") if isinstance(typed, str) else typed or ())]


def parse_ignore(typed: float | None) -> float | None:
    """One value, whether it comes as 255 or as 255.0."""
    return int(typed) if typed is not None and float(typed).is_integer() else typed


def parse_reduce(typed: str | None) -> dict[str, str]:
    """`max` or `z=max,t=each` -> the mode of each axis."""
    modes: dict[str, str] = {}
    for item in typed.lower().replace(" ", "").split(",") if typed else ():
        axis, _, mode = item.rpartition("=")
        require(axis in ("", "z", "t"), f"--reduce {typed}: '{axis}' is neither z nor t. Write it as z=max,t=each.")
        require(mode in REDUCTIONS, f"--reduce {typed}: '{mode}' is not a mode. {suggest(mode, REDUCTIONS)}")
        modes |= dict.fromkeys(axis.upper() or "ZT", mode)
    return dict(sorted(modes.items()))


def parse_split(typed: str | None) -> list[float]:
    """`80,10,10` or `0.8,0.1,0.1` -> fractions."""
    if not typed:
        return []
    mistake = f"--split {typed}: give the shares of train, val and test, adding up to 1 or 100, as in 80,10,10."
    try:
        shares = [float(share) for share in typed.split(",")]
    except ValueError:
        raise UserError(mistake) from None
    whole = any(math.isclose(sum(shares), total) for total in (1, 100))
    require(len(shares) == len(SPLITS) and min(shares) >= 0 and whole, mistake)
    return [share / sum(shares) for share in shares]
