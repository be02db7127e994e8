"""The listing of a folder: subfolders are labels, and train, val and test folders are splits."""

import itertools
import os
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from icvit.console import say
from icvit.errors import UserError, require
from icvit.packing.entries import Entry
from icvit.packing.listings.likeness import seem_channels
from icvit.packing.listings.patterns import captured_columns, compile_pattern, group_files, likely_readings
from icvit.packing.origins import File, blaming
from icvit.packing.readers import ome_zarr
from icvit.packing.readers.base import image_suffixes
from icvit.packing.splits import split_named

HIDDEN = re.compile(r"\.|(__MACOSX|@eaDir|\$RECYCLE\.BIN)$")
THUMBNAIL = re.compile(r"(^|[/_. -])thumb(s|nails?)?([/_. -]|[0-9a-f]{8}-)", re.IGNORECASE)
OTHER_FORMATS = (".czi", ".nd2", ".lif", ".lsm", ".oib", ".ims", ".svs", ".ndpi", ".qptiff", ".bmp", ".gif", ".webp")


def list_image(path: Path) -> list[Entry]:
    """One file, or the images of one OME-Zarr folder."""
    return list(_entries_of(path.absolute().parent, path.name))


def list_folder(folder: Path, pattern: str | None = None) -> list[Entry]:
    """`pattern` groups files that hold one channel each; `none` says that every file is an image."""
    folder = folder.absolute()
    paths = _image_paths(folder)
    if pattern is None:
        _check_not_one_file_per_channel(folder, paths)
    if pattern in (None, "none"):
        found = [(path, entry) for path in paths for entry in _entries_of(folder, path)]
    else:
        found = _grouped(folder, paths, pattern)
    return _labelled(folder, found)


def _image_paths(folder: Path) -> list[str]:
    paths = sorted(_walk(folder, "", frozenset()), key=natural_order)
    unread = tuple(set(OTHER_FORMATS) - set(image_suffixes()))
    paths = _passing_over(paths, THUMBNAIL.search, "thumbnails")
    paths = _passing_over(paths, lambda path: path.lower().endswith(unread), "files in other formats")
    require(paths, f"{folder} holds no images. icvit reads {', '.join(image_suffixes())} and OME-Zarr.")
    for path in paths:
        require(not re.search("[\ud800-\udfff]", path), f"The name {path!a} in {folder} is not UTF-8. Rename it.")
    return paths


def _passing_over(paths: list[str], unwanted: Callable[[str], object], what: str) -> list[str]:
    kept = [path for path in paths if not unwanted(path)]
    if len(kept) < len(paths):
        say(f"Passed over {len(paths) - len(kept):,} {what}, such as {next(filter(unwanted, paths))}.")
    return kept


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    """Links are followed, except back up the tree."""
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as children:
        for child in children:
            if HIDDEN.match(child.name):
                continue
            if child.is_dir() and not ome_zarr.is_zarr(folder / child.name):
                yield from _walk(folder / child.name, f"{prefix}{child.name}/", above | {real})
            elif child.is_dir() or child.name.lower().endswith(image_suffixes() + OTHER_FORMATS):
                yield prefix + child.name


def natural_order(text: str) -> list[str | int]:
    """ch2 before ch10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", text))]


def _entries_of(folder: Path, path: str) -> Iterator[Entry]:
    if path.lower().endswith(image_suffixes()) or not (folder / path).is_dir():
        yield Entry(path, (File(f"{folder}/{path}"),))
        return
    with blaming(folder / path):
        images = ome_zarr.images_in(folder / path)
    for image, well in images:
        group, columns = (f"{path}/{well}", {"plate": path, "well": well}) if well else (None, {})
        yield Entry(image.relative_to(folder).as_posix(), (File(str(image)),), group=group, columns=columns)


def _check_not_one_file_per_channel(folder: Path, paths: list[str]) -> None:
    for reading in likely_readings(paths):
        files = reading.images[0]
        across_splits = len({_place(file.rpartition("/")[0])[0] for file in files}) > 1
        if not across_splits and seem_channels(folder, reading):
            raise UserError(
                f"{folder} looks like one file per channel ({', '.join(files[:3])}). Pass `icvit shards` --pattern "
                f"{shlex.quote(reading.pattern)} to join such files, or --pattern none if each is an image."
            )


def _grouped(folder: Path, paths: list[str], pattern: str) -> list[tuple[str, Entry]]:
    images = group_files(paths, compile_pattern(pattern))
    require(images, f"No file in {folder} fits --pattern {pattern}. They have names such as {paths[0]}.")
    used = {match.string for image in images.values() for match in image.values()}
    _passing_over(paths, lambda path: path not in used, "files that --pattern does not take")
    counts = Counter(channel for image in images.values() for channel in image)
    usual = {channel for channel, count in counts.items() if 2 * count >= len(images)}
    found = []
    for key, image in images.items():
        channels = sorted(image, key=natural_order)
        files, missing = [image[channel].string for channel in channels], sorted(usual - image.keys())
        entry = Entry(
            id=";".join(files),
            origins=tuple(File(f"{folder}/{file}") for file in files),
            channels=tuple(filter(None, channels)),
            columns=captured_columns(image[channels[0]]),
            fault=f"{folder}/{files[0]}: its image has no file for {', '.join(missing)}. Add it." if missing else None,
        )
        found.append((key, entry))
    return found


def _labelled(folder: Path, found: list[tuple[str, Entry]]) -> list[Entry]:
    """The label is the first level of folders that tells images apart, or else the last."""
    places = {parent: _place(parent) for parent in {path.rpartition("/")[0] for path, _ in found}}
    outside = [entry.id for path, entry in found if places[path.rpartition("/")[0]][0] is None]
    if 0 < len(outside) < len(found):
        raise UserError(f"{folder} has train, val or test folders, but {outside[0]} is in none. Move it into one.")
    trees = [names for _, names in places.values() if names]
    if outside:
        _check_no_split_in_longer_names(folder, {name for names in trees for name in names})
    level = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, zip(*trees, strict=False))))
    entries = []
    for path, entry in found:
        split, names = places[path.rpartition("/")[0]]
        entries.append(replace(entry, split=split, label=names[min(level, len(names) - 1)] if names else None))
    return entries


def _place(parent: str) -> tuple[str | None, list[str]]:
    """The split that a folder lies in, and the other names on the way to it."""
    names = [unicodedata.normalize("NFC", name) for name in parent.split("/") if name]
    split = next(filter(None, map(split_named, names)), None)
    return split, [name for name in names if not split or split_named(name) != split]  # archives unpack to test/test


def _check_no_split_in_longer_names(folder: Path, names: Iterable[str]) -> None:
    """train_images and test_images would be two classes of train."""
    alike: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name in sorted(names):
        for word in re.finditer("[A-Z]?[a-z]+|[A-Z]+", name):
            if split := split_named(word[0]):
                alike[name[: word.start()], name[word.end() :]][split] = name
    for named in alike.values():
        require(
            len(named) < 2,
            f"{folder} has the folders {' and '.join(named.values())}, which would be labels and not splits. "
            f"Rename them to {' and '.join(named)}, or list the images in a manifest.",
        )
