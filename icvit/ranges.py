"""Types for settings that have a range. `config.build` holds every given value to it."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    wording: str  # completes "it must be"


Count = Annotated[int, Rule(lambda value: value >= 1, "at least 1")]
Several = Annotated[int, Rule(lambda value: value >= 2, "at least 2")]
Natural = Annotated[int, Rule(lambda value: value >= 0, "0 or more")]
Positive = Annotated[float, Rule(lambda value: value > 0, "above 0")]
NonNegative = Annotated[float, Rule(lambda value: value >= 0, "0 or more")]
Share = Annotated[float, Rule(lambda value: 0 <= value <= 1, "from 0 to 1")]
PositiveShare = Annotated[float, Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")]
BelowOne = Annotated[float, Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")]
RISING = Rule(lambda pair: list(pair) == sorted(pair), "[low, high]")
Interval = Annotated[tuple[Positive, Positive], RISING]
Areas = Annotated[tuple[PositiveShare, PositiveShare], RISING]
