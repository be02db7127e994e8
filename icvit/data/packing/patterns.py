"""One file per channel: which files form an image."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from icvit.errors import UserError, require

# Names that say what a channel shows, as hardly any class does.
STAIN = r"dapi|hoechst\d*|e?[gycrb]fp|mcherry|fitc|tritc|cy[2357]|(?:alexa|af)\d{3}|phalloidin|brightfield|darkfield"
CHANNEL_FOLDER = re.compile(
    rf"(?<![a-z])({STAIN})(?![a-z])|^(dna|rna|bf|dic|phase|nir|v[vh]|masks?|\d{{3}}nm|(ch|channel|band)[ _-]?\d+)$",
    re.IGNORECASE,
)
# Files belong together when their paths are equal but for the groups `channel` and `ignore*`.
READY = {
    "ch": r"(?<![a-z])(?P<channel>ch\d+)[^/]*$",
    "w": r"_(?P<channel>w\d)(?P<ignore>[0-9a-f]{8}-[0-9a-f-]{27}|[a-z ][^_./]*)?[_.][^/]*$",
    "d": r"f\d\d(?P<channel>d\d)\.\w+$",
    "band": r"(?:^|/)(?P<ignore_folder>R\d0m/)?(?!MSK_)(?:[^/]*_)?(?P<channel>B(?:8A|\d\d?))(?P<ignore>_\d0m)?\.\w+$",
    "imagej": r"(?:^|/)(?P<channel>C\d)-[^/]*$",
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
        first = images[_image_key(match)].setdefault(channel, match)
        # Sentinel-2 repeats a band at 10, 20 and 60 m, and the finest sorts first.
        require(
            first is match or pattern.pattern == READY["band"],
            f"{first.string} and {match.string} would be the same channel of one image. Use a stricter --pattern.",
        )
    return images


def captured_columns(match: re.Match[str]) -> dict[str, str]:
    return {name: text or "" for name, text in match.groupdict().items() if not _varies_by_channel(name)}


def _varies_by_channel(group: str) -> bool:
    return group == "channel" or group.startswith("ignore")


def _image_key(match: re.Match[str]) -> str:
    key = match.string
    for start, stop in sorted(
        (match.span(name) for name in match.re.groupindex if _varies_by_channel(name)), reverse=True
    ):
        key = key[:start] + key[stop:] if start >= 0 else key
    return key


class Reading(NamedTuple):
    """A way to take many of a folder's files for channels."""

    pattern: str
    files: list[str]  # of one image
    stated: bool  # the names say so, and do not only allow it


def likely_readings(paths: list[str]) -> Iterator[Reading]:
    """By the files' names, then by each level of folders."""
    for name in READY:
        if name != "folder" and (found := _usual_image(paths, name, 1 / 3)):
            numbered = name == "suffix" and all(re.search(r"\d\d$", channel) for channel in found)  # wells, fields
            if not numbered:
                yield Reading(name, list(found.values()), name not in ("suffix", "stain"))
    parents, by_folders = {tuple(path.split("/")[:-1]) for path in paths}, []
    depth = max(map(len, parents))
    for level in reversed(range(depth)):
        names = {parent[level] for parent in parents if level < len(parent)}
        plain = "^" + "[^/]+/" * level + "(?P<channel>[^/]+)/"
        patterns = ["folder" if level == depth - 1 else plain]
        if any(map(CHANNEL_FOLDER.search, names)):
            patterns.append(plain + "(?:.*(?P<ignore>(?i:(?P=channel))))?")  # as in dapi/cell7_dapi.tif
        stated = len(patterns) > 1
        for pattern in patterns if len(names) > 1 else ():
            # Classes may number their files alike, but then seldom have just as many.
            if found := _usual_image(paths, pattern, 1 / 3 if stated else 0.9):
                by_folders.append(Reading(pattern, list(found.values()), stated))
    yield from sorted(by_folders, key=lambda reading: not reading.stated)


def _usual_image(paths: list[str], pattern: str, share: float) -> dict[str, str]:
    """One image's file for each channel, if over this share of the files form images with those channels."""
    try:
        images = list(group_files(paths, compile_pattern(pattern)).values())
    except UserError:
        return {}
    for channels, count in Counter(frozenset(image) for image in images if len(image) > 1).most_common(1):
        if count * len(channels) > share * len(paths):
            return {channel: match.string for channel, match in next(i for i in images if i.keys() == channels).items()}
    return {}
