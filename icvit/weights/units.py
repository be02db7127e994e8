"""Whether images are in the units that weights were trained on. A dim or a bright plate is; a rescaled one is not."""

import math
from collections.abc import Sequence

import numpy as np

from icvit.data.shards import Channel

BRIGHTEST = 10  # times the greatest trained value, for the root mean square of the images
FAINTEST = 100  # times below the trained root mean square, for their greatest value
BELOW = 5  # times below the least trained value, for their greatest
RINGING = 1.25  # how far resizing may take a value beyond its type


def other_units(seen: Sequence[Channel], dtype: str, trained: Sequence[Channel], trained_dtype: str) -> str | None:
    """Says how the channels differ, if they are in other units. It takes all that are not blank to show that."""
    ours, theirs = np.dtype(trained_dtype), np.dtype(dtype)
    least, most = min(channel.min for channel in trained), max(channel.max for channel in trained)
    found = min(channel.min for channel in seen), max(channel.max for channel in seen)
    pairs = [(new, known) for new, known in zip(seen, trained, strict=True) if new.std and known.std]
    counted = ours.kind != "f"
    narrowed = theirs.kind != "f" and (
        most > np.iinfo(theirs).max or (counted and theirs.itemsize == 1 < ours.itemsize)
    )
    if (
        narrowed
        or (counted and found[1] > RINGING * np.iinfo(ours).max)
        or (counted and theirs.kind == "f" and pairs and max(map(abs, found)) <= 1 < most)
        or (pairs and all(_is_far(new, known, theirs.kind != "f", counted) for new, known in pairs))
    ):
        return (
            f"The weights were trained on {ours} values from {least:g} to {most:g}, and these are {theirs} from "
            f"{found[0]:g} to {found[1]:g}, so they seem to be in other units."
        )
    return None


def _is_far(new: Channel, known: Channel, whole: bool, counted: bool) -> bool:
    """Images of `whole` numbers cannot have been divided, however dark they are.

    Unless the trained images were `counted` in whole numbers, a faint one may be an empty field among them.
    """
    bright = math.hypot(new.mean, new.std) > BRIGHTEST * max(-known.min, known.max)
    peak = max(-new.min, new.max)
    faint = not whole and (counted or peak <= 1) and FAINTEST * peak < math.hypot(known.mean, known.std)
    below = not whole and BELOW * peak < known.min
    centred = known.min >= 0 and new.min < -new.std / 20 and new.mean < new.std / 10
    z_scores = not whole and new.min < min(known.min, 0) - new.std / 2 and 10 * new.max < known.mean
    return bright or faint or below or centred or z_scores
