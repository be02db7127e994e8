"""Names that follow no known scheme, but differ in one token that may be their channel."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal

# Names that say what a channel shows, as hardly any class does.
STAIN = r"dapi|hoechst\d*|e?[gycrb]fp|mcherry|fitc|tritc|cy[2357]|(?:alexa|af)\d{3}|phalloidin|brightfield|darkfield"
# Names that a channel or a class may have.
MARKER = r"nuc(?:lei|leus|lear)?|cyto(?:plasm)?|mito(?:chondria)?|membrane|golgi|actin|tubulin|dna|ki-?67|cd\d+[a-z]?"
LIGHT = r"red|green|blue|nir|swir\d*|phase|trans|dic|bf|bright field|phase contrast|texas red|txred"
CHANNEL_NAME = re.compile(rf"(?<![a-z])({STAIN}|{MARKER}|{LIGHT})(?![a-z])", re.IGNORECASE)
COUNTS_CHANNELS = re.compile(
    r"chn?|chan|channel|kanal|canal|wl?|wave(length)?|lambda|band|filter|laser|led|ex|em|det(ector)?"
)
COUNTS_OTHERS = re.compile(
    r"[fmprstxyz]|xy|fld|field|fov|site|pos(ition)?|tile|patch|crop|roi|row|col(umn)?|well|plate|im(g|age)?|cell|obj(ect)?"
    r"|rep(licate)?|sample|slide|section|scene|series|day|mouse|patient|aug|class|label|batch|run|exp"
)
TOKENS = (
    (r"[A-Za-z]+(?: [A-Za-z]+)*\d*|\d+", r"[A-Za-z ]*\d*"),
    (r"[^_]+", r"[^_/]+"),
)  # to split by, and to match any one
MOST_NAMED, MOST_UNNAMED = 64, 8  # channels

Strength = Literal["state", "suggest", "on a map", "allow", "hint"]


def token_patterns(paths: list[str]) -> Iterator[tuple[str, Strength]]:
    """A pattern for each token that takes a few values, and how strongly these speak for channels."""
    stems = {re.sub(r"(\.ome)?\.\w+$", "", path.rpartition("/")[2]) for path in paths}
    for token, wildcard in TOKENS:
        names = list(map(re.compile(f"({token})").split, stems))  # tokens at the odd places
        ((layout, _),) = Counter(tuple(name[::2]) for name in names).most_common(1)
        columns = list(zip(*(name for name in names if tuple(name[::2]) == layout), strict=True))
        values = [sorted(set(column)) for column in columns]
        varying = [place for place in range(len(columns)) if len(values[place]) > 1]
        for place in (place for place in varying if len(values[place]) <= MOST_NAMED):
            # An instrument may write a channel's number or its filter as well as its name.
            pairs = {other: len(set(zip(columns[place], columns[other], strict=True))) for other in varying}
            along = [other for other in varying if pairs[other] == len(values[place]) == len(values[other])]
            before = values[place - 2][0] if place > 1 and place - 2 not in varying else ""
            if strength := _strength(values[place], before, first=place == 1, alone=along == varying):
                yield _pattern(values, place, along, wildcard), strength


def _strength(values: Sequence[str], before: str, first: bool, alone: bool) -> Strength | None:
    """`alone` says that the names differ in nothing else."""
    if 2 * sum(bool(CHANNEL_NAME.search(value)) for value in values) >= len(values):
        return "suggest"
    counted = [re.fullmatch(r"([A-Za-z ]*?) ?(\d+)( ?nm)?", value) for value in values]
    words = {(number[1] or before).lower().rpartition(" ")[2] for number in counted if number}
    if all(counted):
        numbers = sorted(int(number[2]) for number in counted if number)
        wavelengths = 340 <= numbers[0] <= numbers[-1] <= 900 and all(b - a >= 15 for a, b in pairwise(numbers))
        if any(map(COUNTS_OTHERS.fullmatch, words)) or all(re.fullmatch(r"[A-P]\d\d", value) for value in values):
            return None
        if (len(words) == 1 and COUNTS_CHANNELS.fullmatch(min(words))) or (wavelengths and not alone):
            return "suggest"
        if len(words) > 1 and all(len(word) == 1 for word in words):  # wells
            return None
    return None if first or alone or len(values) > MOST_UNNAMED else "hint"


def _pattern(values: list[list[str]], channel: int, along: list[int], wildcard: str) -> str:
    """From the separator before the first token that follows the channel, to the end of the name."""
    parts = ["(?:^|/)"] if along[0] == 1 else []
    for place in range(along[0] - 1, len(values)):
        if place in along:
            name = "channel" if place == channel else f"ignore{place}"
            parts.append(f"(?P<{name}>{'|'.join(map(re.escape, values[place]))})")
        else:
            fixed = len(values[place]) == 1 and not re.search(r"\d", values[place][0])  # else it may count slices
            parts.append(re.escape(values[place][0]) if fixed else wildcard)
    return "".join(parts) + r"(?:\.ome)?\.\w+$"
