"""Which of a folder's files are images. Their first bytes decide, and all others are counted by reason."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from icvit.console import say
from icvit.errors import require
from icvit.packing import left_out
from icvit.packing.origins import OTHER_FORMATS, reader_of
from icvit.packing.readers import ome_sets, ome_zarr, sidecars, slides
from icvit.packing.readers.base import image_suffixes

HIDDEN = re.compile(r"\.|(__MACOSX|@eaDir|\$RECYCLE\.BIN)$")
THUMBNAIL = re.compile(r"(^|[/_. -])thumb(s|nails?)?([/_. -]|[0-9a-f]{8}-)", re.IGNORECASE)
UNFINISHED = re.compile(r"(~|\.(bak|orig|old|tmp|part|partial|crdownload))$", re.IGNORECASE)
QUALITY_MASK = re.compile(r"_udm2?(_clip)?\.tiff?$", re.IGNORECASE)  # Planet's
PHOTOGRAPH = re.compile(rf"(?P<folder>(?:.*/)?)(?:(?P<slide>[^/]+?)[ _.-]+)?{slides.WORDS}\.\w+", re.IGNORECASE)
PHOTOGRAPH_WORD = re.compile(rf"(?<![a-z]){slides.WORDS}s?(?![a-z]|[ _-]?free)", re.IGNORECASE)
PHOTOGRAPH_FOLDER = re.compile(rf"(^|/){slides.WORDS}s?$", re.IGNORECASE)
PICTURES = (".jpg", ".jpeg", ".png", ".bmp")
SLIDES = (".svs", ".ndpi", ".scn", ".qptiff", ".czi", ".bif", ".mrxs", ".vsi", ".vms")


def image_paths(folder: Path, by_pattern: bool) -> tuple[list[str], list[str]]:
    """The images below `folder`, and those in other formats whose own folder has nothing else."""
    paths = sorted(_walk(folder, "", frozenset()), key=natural_order)
    paths = passing_over(paths, THUMBNAIL.search, "thumbnails")
    paths = passing_over(paths, sidecars.NAMES.search, "sidecar files")
    paths = passing_over(paths, UNFINISHED.search, "backups and unfinished copies")
    paths = passing_over(paths, _photograph_test(paths, by_pattern), slides.PHOTOGRAPHS)
    if mirax := {path[: -len(".mrxs")] for path in paths if path.lower().endswith(".mrxs")}:  # its label is among them
        paths = passing_over(paths, lambda path: _folder(path) in mirax, "parts of MIRAX slides")
    if not by_pattern:  # which says itself what it takes
        paths = passing_over(paths, QUALITY_MASK.search, "quality masks")
    unread = {path for path in paths if not _is_image(folder, path)}
    foreign = {path for path in unread if path.lower().endswith(OTHER_FORMATS)}
    paths = passing_over(paths, (unread - foreign).__contains__, "files that are not images")
    filled = {above for path in paths if path not in unread for above in _folders_above(path)} if foreign else set()
    alone = [path for path in paths if path in foreign and _folder(path) not in filled]
    paths = passing_over(paths, (foreign - set(alone)).__contains__, "images in formats that icvit does not read")
    require(paths, f"{folder} holds no images. icvit reads {', '.join(image_suffixes())} and OME-Zarr.")
    for path in paths:
        require(not re.search("[\ud800-\udfff]", path), f"The name {path!a} in {folder} is not UTF-8. Rename it.")
    return [path for path in paths if path not in foreign], alone


def passing_over(paths: list[str], unwanted: Callable[[str], object], what: str) -> list[str]:
    kept = [path for path in paths if not unwanted(path)]
    if len(kept) < len(paths):
        say(f"Passed over {len(paths) - len(kept):,} {what}, such as {next(filter(unwanted, paths))}.")
        left_out.note({what: len(paths) - len(kept)})
    return kept


def natural_order(text: str) -> list[str | int]:
    """ch2 before ch10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", text))]


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    """Links are followed, except back up the tree."""
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as children:
        for child in children:
            if HIDDEN.match(child.name):
                continue
            if child.is_dir() and not ome_zarr.seems_zarr(folder / child.name):
                yield from _walk(folder / child.name, f"{prefix}{child.name}/", above | {real})
            else:
                yield prefix + child.name


def _is_image(folder: Path, path: str) -> bool:
    if path.lower().endswith(image_suffixes()) or (folder / path).is_dir():
        return True
    if (folder / path).is_file():
        with suppress(OSError, SyntaxError):  # the second is XML's
            reader = reader_of(folder / path)
            return bool(ome_sets.first_files(folder / path) if isinstance(reader, ome_sets.Companion) else reader)
    return False


def _folders_above(path: str) -> list[str]:
    return ["", *(path[: slash.start()] for slash in re.finditer("/", path))]


def _photograph_test(paths: list[str], by_pattern: bool) -> Callable[[str], bool]:
    """For such as `a_label.jpg` or `labels/a.jpg` beside `a.svs`. A pattern may take `a_label.tif` as a channel."""
    named = list(filter(PHOTOGRAPH_WORD.search, paths))
    scans = [path for path in paths if path.lower().endswith(SLIDES)] if named else []
    stems = {*paths, *map(_stem, paths)} if named else set()
    beside, scan_names = {_folder(path) for path in scans}, {_stem(path).rpartition("/")[2] for path in scans}

    def is_photograph(path: str) -> bool:
        folder, name = _folder(path), path.rpartition("/")[2]
        ending, lower = PHOTOGRAPH.fullmatch(path), name.lower()
        paired = ending and f"{ending['folder']}{ending['slide']}" in stems
        if lower.endswith(SLIDES):
            return bool(paired)
        if not (folder in beside or _folder(folder) in beside):
            paired = paired and (not by_pattern or lower.endswith((".jpg", ".jpeg")))
        elif ending or (lower.endswith(PICTURES) and PHOTOGRAPH_WORD.search(name)):
            return True
        return bool(paired or (_stem(name) in scan_names and PHOTOGRAPH_FOLDER.search(folder)))

    return set(filter(is_photograph, named)).__contains__


def _folder(path: str) -> str:
    return path.rpartition("/")[0]


def _stem(path: str) -> str:
    return re.sub(r"(\.ome)?\.\w+$", "", path)
