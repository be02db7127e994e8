"""One file per channel: which files form an image."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from icvit.errors import UserError, require
from icvit.packing.listings.stacks import Span, Wells, counts_planes, without
from icvit.packing.listings.tokens import COUNTS_OTHERS, MARKER, MOST_UNNAMED, STAIN, Strength, token_patterns
from icvit.packing.splits import split_named

CHANNEL_FOLDER = re.compile(
    rf"(?<![a-z])({STAIN})(?![a-z])|^(dna|rna|bf|dic|phase|nir|v[vh]|masks?|\d{{3}}nm|(ch|channel|band)[ _-]?\d+)$",
    re.IGNORECASE,
)
MARKER_FOLDER = re.compile(
    rf"(?<![a-z])({MARKER}|protein|marker|stain|seg(mentation)?|label)s?(?![a-z])"
    r"|^(er|agp|red|green|blue|yellow|ir|depth|thermal|gt|[bcdw]\d\d?a?|[3-7]\d\d)$",
    re.IGNORECASE,
)
BATCH_FOLDER = re.compile(
    r"(plate|batch|rep(licate)?|run|exp(eriment)?|day|well|field|site|fov|slide|sample|patient|donor)[ _-]?[a-z]?\d+",
    re.IGNORECASE,
)
FIELD_FOLDER = re.compile(
    r"(?<![a-z])(roi|point|fov|pos(ition)?|xy|field|site|scene|region|core)[ _-]?[a-z]?\d+", re.IGNORECASE
)
# Patterns without a name of their own, for messages.
BY_FILE_NAME = r"/(?P<channel>[^/.]+)\.[^/]+$"  # point1/CD3.tif
BY_MARKER = rf"(?i)(?<![a-z])(?P<channel>{MARKER})(?![a-z])[^/]*$"
BY_LASER = r"[_-](?P<channel>405|488|555|56[18]|594|63[37]|64[07])(?:nm)?\.[^/]+$"
BY_LAST_DIGITS = r"(?:^|/)\d{6}-\d+-\d{6}(?P<channel>\d{3})\.\w+$"  # Columbus
BAND = r"(?:B(?:and_?)?(?:8A|3N|\d{1,3})(?:_VCID_\d)?|[VH]{2})(?![a-z0-9])"  # or a radar's polarisation
# Files belong together when their paths are equal but for the groups `channel` and `ignore*`.
READY = {
    "ch": r"(?<![a-z])(?P<channel>ch\d+)[^/]*$",
    "w": r"_(?P<channel>w\d)(?P<ignore>[0-9a-f]{8}-[0-9a-f-]{27}|[a-z ][^_./]*)?[_.][^/]*$",
    "d": r"f\d\d(?P<channel>d\d)\.\w+$",
    "wv": r"(?<![a-z])wv[ _-]?(?P<channel>[^/()]+?)(?:[ _-](?:z|time)[ _-]?\d[^/]*|\)[^/]*|\.\w+)$",
    "imagej": r"(?:^|/)(?P<channel>C\d)-[^/]*$",
    "c": r"(?:(?<=\d)(?P<ignore>A\d\d)Z\d+|(?<![a-z]))(?P<channel>c(?:hannel)?\d+)"
    r"(?![\d+]|-\d\D|[^/]*(?<![a-z])c\d)[^/]*$",
    "band": r"(?:^|/)(?P<ignore_folder>R\d0m/)?(?!MSK_)(?:[^/]*?[_. -])??(?P<ignore_product>S[RT]_)?"
    rf"(?P<channel>{BAND})(?![^/]*[_. -](?:{BAND}))[^/]*?(?P<ignore>_\d0m|-00\d(?:-cog)?)?\.\w+$",
    "suffix": r"[_-](?P<channel>[a-z][a-z0-9]*)(?:\.ome)?\.\w+$",
    "stain": rf"(?<![a-z])(?P<channel>{STAIN})(?![a-z])[^/]*$",
    "folder": r"(?P<channel>[^/]+)/[^/]+$",
}


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(READY[pattern], re.IGNORECASE) if pattern in READY else re.compile(pattern)
    except re.error as error:
        raise UserError(f"--pattern {pattern} is not a regular expression ({error}). Correct it.") from error
    require(
        compiled.groupindex,
        f"--pattern {pattern}: use one of {', '.join(READY)} or none, or a regular expression with named groups, "
        r"such as '_(?P<channel>[a-z]+)\.tif'.",
    )
    return compiled


def group_files(paths: Iterable[str], pattern: re.Pattern[str]) -> dict[str, dict[str, re.Match[str]]]:
    """For each image, the match of each channel's file. Paths that do not match are left out."""
    images: dict[str, dict[str, re.Match[str]]] = defaultdict(dict)
    for match in filter(None, map(pattern.search, paths)):
        channel = match.groupdict().get("channel") or ""
        first = images[without(match.string, channel_spans(match))].setdefault(channel, match)
        # Sentinel-2 repeats a band at 10, 20 and 60 m, and the finest sorts first.
        require(
            first is match or pattern.pattern == READY["band"],
            f"{first.string} and {match.string} would be the same channel of one image. Use a stricter --pattern.",
        )
    return images


def captured_columns(match: re.Match[str]) -> dict[str, str]:
    return {name: match[name] or "" for name in _other_groups(match) if not counts_planes(name, match[name] or "")}


def _other_groups(match: re.Match[str]) -> list[str]:
    return [name for name in match.re.groupindex if not _varies_by_channel(name)]


def _varies_by_channel(group: str) -> bool:
    return group == "channel" or group.startswith("ignore")


def channel_spans(match: re.Match[str]) -> list[Span]:
    return [match.span(name) for name in match.re.groupindex if _varies_by_channel(name) and match.start(name) >= 0]


def column_spans(match: re.Match[str]) -> dict[str, Span]:
    return {name: match.span(name) for name in _other_groups(match) if match.start(name) >= 0}


class Reading(NamedTuple):
    """A way to take many of a folder's files for channels."""

    pattern: str
    images: list[list[str]]  # the files of each
    names: Strength  # how strongly the names speak for it


def likely_readings(paths: list[str]) -> Iterator[Reading]:
    """By the files' names, then by each level of folders."""
    stems = {path.rpartition("/")[2].partition(".")[0] for path in paths}
    named = any(re.fullmatch(f"{STAIN}|{MARKER}", stem, re.IGNORECASE) for stem in stems)
    fields = all(map(FIELD_FOLDER.search, _last_folders(paths))) and not only_counted(paths)
    ready = (name for name in READY if name != "folder")
    for name in [*[BY_FILE_NAME] * named, *ready, BY_MARKER, BY_LASER, BY_LAST_DIGITS, *[BY_FILE_NAME] * fields]:
        if (images := _usual_images(paths, name)) and (strength := _strength(name, images, paths)):
            yield Reading(name, _files(images), strength)
    found = ((pattern, _usual_images(paths, pattern), strength) for pattern, strength in token_patterns(paths))
    by_token = [Reading(pattern, _files(images), strength) for pattern, images, strength in found if images]
    yield from sorted(by_token, key=lambda reading: (reading.names != "suggest", -sum(map(len, reading.images))))
    yield from sorted(_readings_by_folder(paths), key=lambda reading: reading.names != "state")


def _strength(name: str, images: list[dict[str, re.Match[str]]], paths: list[str]) -> Strength | None:
    """B02 and C02 are also wells, and c2 is also a column or a cell."""
    channels, first = list(images[0]), next(iter(images[0].values()))
    before, after = first.string[: first.start("channel")], first.string[first.end("channel") :]
    if name in ("c", "band") and Wells(paths)(first.string, len(before)):
        return None
    if name == "c":
        if re.search(r"(?<![a-z])r(ow)?\d+[_-]?$", before, re.IGNORECASE):
            return "hint"
        if before[-1:].isdecimal() or channels[0].lower().startswith("channel"):
            return "state"
        if seem_counted_in_classes(paths):
            return "hint"
        wells = all(re.fullmatch(r"C\d\d", channel) and channel > "C01" for channel in channels)
        return "allow" if wells or (len(images) == 1 and len(channels) > MOST_UNNAMED) else "suggest"
    if name == "band" and after.lower().endswith((".png", ".jpg", ".jpeg")) and seem_counted_in_classes(paths):
        return "hint"
    if name == "band":
        last = re.fullmatch(r"(_\d0m)?\.\w+", after) and before[-1:] in "/_."
        return "state" if last or before.endswith("refl_") or not re.fullmatch(r"[Bb]\d+", channels[0]) else "on a map"
    if name == "suffix" and all(map(_counts_images, channels)):
        return None
    if name == "suffix" and channels[0][-1].isdecimal() and seem_counted_in_classes(paths):
        return "hint"
    return "state" if name in READY and name not in ("suffix", "stain") else "suggest"


def _counts_images(token: str) -> bool:
    """As B02, pos1 and sample3 do."""
    return bool(re.search(r"\d\d$", token) or re.fullmatch(rf"(?:{COUNTS_OTHERS.pattern})\d", token.lower()))


def seem_counted_in_classes(paths: list[str]) -> bool:
    """Whether they lie in several folders that name no field or well, and each name has one number, as cell_t1 does."""
    folders = _last_folders(paths)
    places = any(FIELD_FOLDER.search(name) or re.fullmatch(r"[A-P]?\d\d+", name) for name in folders)
    names = (path.rpartition("/")[2].partition(".")[0] for path in paths)
    return len(folders) > 1 and not places and all(re.fullmatch(r"\D*\d+\D*", name) for name in names)


def _last_folders(paths: list[str]) -> set[str]:
    return {path.rpartition("/")[0].rpartition("/")[2] for path in paths}


def _readings_by_folder(paths: list[str]) -> Iterator[Reading]:
    parents = {tuple(path.split("/")[:-1]) for path in paths}
    levels = [{parent[level] for parent in parents if level < len(parent)} for level in range(max(map(len, parents)))]
    varying = [level for level, names in enumerate(levels) if len(names) > 1 and not all(map(split_named, names))]
    classes = [level for level in varying if not all(map(BATCH_FOLDER.fullmatch, levels[level]))]
    marked = [level for level in varying if any(map(MARKER_FOLDER.search, levels[level]))]
    for level in sorted(varying, key=lambda level: (level not in marked, -level)):
        names, plain = levels[level], "^" + "[^/]+/" * level + "(?P<channel>[^/]+)/"
        pattern, markers = "folder" if level == len(levels) - 1 else plain, level in marked
        if images := _usual_images(paths, pattern):
            unexplained = markers or not only_counted(paths) or (level in classes and len(classes) > 1)
        else:
            pattern = plain + "(?:.*(?P<ignore>(?i:(?P=channel))))?"  # as in dapi/cell7_dapi.tif
            images, unexplained = _usual_images(paths, pattern), markers
        if images:
            strong = unexplained and len(images) * len(images[0]) > 0.9 * len(paths)  # classes seldom have just as many
            yield Reading(pattern, _files(images), "state" if _are_stains(names) else "suggest" if strong else "allow")


def _are_stains(names: set[str]) -> bool:
    """But gfp_positive and gfp_negative are classes."""
    stains = {found[0].lower() for found in map(CHANNEL_FOLDER.search, names) if found}
    return any(not all(stain in name.lower() for name in names) for stain in stains)


def only_counted(paths: list[str]) -> bool:
    """Whether the files' names only count them, as img0 to img99 do, and so say nothing of where each was taken."""
    names = [re.fullmatch(r"(.*?)(\d+)(\D*)", name) for name in {path.rpartition("/")[2] for path in paths}]
    numbers = {int(name[2]) for name in names if name}
    return len({name and (name[1], name[3]) for name in names}) == 1 and max(numbers, default=2) <= len(numbers)


def _usual_images(paths: list[str], pattern: str) -> list[dict[str, re.Match[str]]]:
    """Those with the commonest set of channels, if they hold over a third of the files."""
    try:
        images = list(group_files(paths, compile_pattern(pattern)).values())
    except UserError:
        return []
    for channels, count in Counter(frozenset(image) for image in images if len(image) > 1).most_common(1):
        if 3 * count * len(channels) > len(paths):
            return [image for image in images if image.keys() == channels]
    return []


def _files(images: list[dict[str, re.Match[str]]]) -> list[list[str]]:
    return [[image[channel].string for channel in images[0]] for image in images]
