"""Slices and time points that are counted in the names of files or folders. They are planes of one image."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from icvit.errors import UserError

Span = tuple[int, int]
Numbers = tuple[int, ...]

# The first letter of a group's name is its axis. Not times: a date's 20230101T1010, the level L1T and the tile T33UUP.
TOKENS = re.compile(
    r"(?<![a-z])(?:(?P<z>(?:z(?:s|[ _-]?(?:step|stack|slice|plane|pos|index))?|slice|plane|focus)[ _=-]?\d+)"
    r"|(?<!\d{7})(?<!-\d\d-\d\d)(?<!_L1)"
    r"(?P<t>(?:t[pm]?|time(?:[ _-]?point)?|frame)[ _=-]?\d+(?: - \d+ ms)?)(?!\d|(?-i:[A-Z]{3}))"
    r"|(?<=f\d\d)(?P<z_harmony>p\d+)(?=-ch\d)|(?P<t_harmony>sk\d+)(?=fk\d)"
    r"|(?P<t_incucyte>\d+d\d\dh\d\dm|\d{4}y\d\dm\d\dd_\d\dh\d\dm))",
    re.IGNORECASE,
)
# Names in which only its place says what a number counts.
BARE_NUMBERS = re.compile(
    r"img(?P<t_micromanager>_\d{9})_.+(?P<z_micromanager>_\d{3})\.\w+"
    r"|[A-P]\d+(?:_-?\d+){3}(?:Z\d+)?_[^_]+(?P<t_cytation>_\d{3})\.\w+"
    r"|.+(?P<t_evos>_p\d\d)(?:_z\d+)?_\d_[A-P]\d\df\d\dd\d\.\w+"
    r"|.+_\d+(?P<z_squid>_\d+)_(?:Fluorescence|BF_LED).+"
    r"|\d{6}-\d+-(?P<t_columbus>\d{3})(?P<z_columbus>\d{3})\d{3}\.\w+"
)
PLANE_FOLDER = re.compile(
    r"(?!T\d$)(?i:z[ _-]?(step|stack|slice|plane)?|slice|plane|tp?|time[ _-]?(point)?|frame)[ _-]?\d+"
)
SHORT_TIME = re.compile(r"(?<![a-z])t[pm]?[ _=-]?\d+", re.IGNORECASE)


class Spot(NamedTuple):
    """Where a file belongs."""

    image: str  # its path without what differs among an image's files
    t: Numbers
    z: Numbers


def find_spot(path: str, groups: dict[str, Span], cut: list[Span], is_well: "Wells", named: set[str]) -> Spot:
    """`groups` are those of the user's pattern, `cut` the spans that differ between channels, and `named` the folders
    that count nothing."""
    numbers: dict[str, list[int]] = defaultdict(list)
    tokens = [(name, span) for name, span in groups.items() if counts_planes(name, path[slice(*span)])]
    taken = [*cut, *(span for _, span in tokens)]
    for axis, (start, stop) in _tokens(path):
        column = any(start <= first and last == stop for first, last in groups.values())  # the user keeps it apart
        if named and path[path.rfind("/", 0, start) + 1 : path.find("/", start)] in named:
            continue
        if not (column or any(first < stop and start < last for first, last in taken) or is_well(path, start)):
            tokens.append((axis, (start, stop)))
    for axis, span in tokens:
        numbers[axis] += map(int, re.findall(r"\d+", path[slice(*span)]))
    image = without(path, [*cut, *(span for _, span in tokens)])
    if tokens:
        *folders, name = image.split("/")
        image = "/".join([*filter(None, (folder.strip(" _-") for folder in folders)), name])
    return Spot(image, tuple(numbers["t"]), tuple(numbers["z"]))


def counts_planes(group: str, text: str) -> bool:
    return group in ("t", "z") and any(map(str.isdecimal, text))


def _tokens(path: str) -> Iterator[tuple[str, Span]]:
    for token in TOKENS.finditer(path):
        yield str(token.lastgroup)[0], token.span()
    if name := BARE_NUMBERS.fullmatch(path, path.rfind("/") + 1):
        yield from ((group[0], name.span(group)) for group, text in name.groupdict().items() if text)


def named_folders(parents: Iterable[str]) -> set[str]:
    """Those whose `t3` is part of a name: NIH3T3 and TP53_KO, or t1 and t2 beside control. Times come in a series."""
    siblings = defaultdict(set)
    for levels in (parent.split("/") for parent in parents):
        for depth, name in enumerate(levels):
            siblings[tuple(levels[:depth])].add(name)
    named: set[str] = set()
    counting: set[str] = set()
    for names in siblings.values():
        rests = {name: SHORT_TIME.sub("", name) for name in names if SHORT_TIME.search(name)}
        repeats = Counter(rests.values())
        named |= rests.keys()
        counting |= {
            name for name, rest in rests.items() if len(rests) == len(names) and (repeats[rest] > 1 or not rest)
        }
    return named - counting


class Wells:
    """A letter and a number name a well where a file has the same name in the row before or after."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = set(paths)

    def __call__(self, path: str, start: int) -> bool:
        if not (path[start].isupper() and path[start + 1].isdecimal()):
            return False
        return any(f"{path[:start]}{chr(ord(path[start]) + step)}{path[start + 1 :]}" in self.paths for step in (-1, 1))


def without(text: str, spans: Iterable[Span]) -> str:
    for start, stop in sorted(spans, reverse=True):
        text = text[:start] + text[stop:]
    return text


def arrange(channels: dict[str, dict[Spot, str]]) -> dict[str, list[list[str]]]:
    """Each channel's files by frame and slice. Projections saved beside the slices go, and an unfinished last frame."""
    grids: dict[str, dict[Numbers, dict[Numbers, str]]] = defaultdict(lambda: defaultdict(dict))
    for channel, files in channels.items():
        timed, sliced = any(spot.t for spot in files), any(spot.z for spot in files)
        for spot in sorted(files):
            if bool(spot.t) == timed and bool(spot.z) == sliced:
                grids[channel][spot.t][spot.z] = files[spot]
    slices = {channel: set().union(*grid.values()) for channel, grid in grids.items()}
    frames = sorted(set().union(*grids.values()))

    def lacking(frame: Numbers) -> list[str]:
        return [channel for channel, grid in grids.items() if set(grid.get(frame, ())) != slices[channel]]

    if len(frames) > 1 and lacking(frames[-1]):
        frames.pop()
    deepest = max(map(len, slices.values()))
    short = [channel for channel in slices if 1 < len(slices[channel]) < deepest]  # one plane can stand for a stack
    if wanting := short or [channel for frame in frames for channel in lacking(frame)]:
        whose = f" for {wanting[0]}" if wanting[0] else ""
        raise UserError(f"its image lacks some of the slices or frames{whose}. Add their files.")
    return {channel: [list(grid[frame].values()) for frame in frames] for channel, grid in grids.items()}
