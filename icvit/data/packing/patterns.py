"""One file per channel: which files form an image."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from icvit.errors import UserError, require

# Files belong together when their paths are equal but for the groups `channel` and `ignore*`.
READY = {
    "ch": r"(?<![a-z])(?P<channel>ch\d+)[^/]*$",
    "w": r"_(?P<channel>w\d)(?P<ignore>[0-9a-f]{8}-[0-9a-f-]{27}|[a-z ][^_./]*)?[_.][^/]*$",
    "d": r"f\d\d(?P<channel>d\d)\.\w+$",
    "band": r"(?:^|/)(?P<ignore_folder>R\d0m/)?(?!MSK_)(?:[^/]*_)?(?P<channel>B(?:8A|\d\d?))(?P<ignore>_\d0m)?\.\w+$",
    "suffix": r"[_-](?P<channel>[a-z][a-z0-9]*)(?:\.ome)?\.\w+$",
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


def likely_pattern(paths: list[str]) -> tuple[str, list[str]] | None:
    """A ready pattern under which many files form images with the same channels, and the files of one such image."""
    for name in READY:
        try:
            images = list(group_files(paths, compile_pattern(name)).values())
        except UserError:
            continue
        shapes = Counter(frozenset(image) for image in images if len(image) > 1)
        for channels, count in shapes.most_common(1):
            numbered = name == "suffix" and all(re.search(r"\d\d$", channel) for channel in channels)  # wells, fields
            if count * len(channels) > len(paths) / 3 and not numbered:
                return name, [match.string for match in next(i for i in images if i.keys() == channels).values()]
    return None
