"""The listing of a folder: subfolders are labels, and train, val and test folders are splits."""

import functools
import itertools
import os
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from icvit.console import say
from icvit.errors import UserError, require
from icvit.packing import left_out
from icvit.packing.entries import Entry
from icvit.packing.listings import patterns, stacks
from icvit.packing.listings.likeness import in_ome_set, seem_channels, seem_planes
from icvit.packing.listings.stacks import Spot
from icvit.packing.listings.walk import image_paths, natural_order, passing_over
from icvit.packing.origins import File, blaming
from icvit.packing.parts import SetMember, Stack
from icvit.packing.readers import ome_sets, ome_zarr
from icvit.packing.readers.base import image_suffixes
from icvit.packing.splits import split_named

Found = list[tuple[str, Entry]]  # each with the path whose folders give its label and split


@dataclass
class _Image:
    path: str  # of its first file, without the channel
    columns: dict[str, str]
    files: dict[str, dict[Spot, str]] = field(default_factory=dict)  # by channel


def list_image(path: Path) -> list[Entry]:
    """One file, the whole OME-TIFF set that it belongs to, or the images of one OME-Zarr folder."""
    path = path.absolute()
    if in_ome_set(path) and (metadata := ome_sets.metadata_of(path)):
        members = _members(path.parent, metadata)
        if members and [entry.id for entry in members] != [path.name]:
            return members
    entries = list(_entries_of(path.parent, path.name))
    require(entries, f"{path} holds only a slide's photographs, which are never packed. Name the scan.")
    return entries


def list_folder(folder: Path, pattern: str | None = None, planes: bool = False) -> list[Entry]:
    """`pattern` groups files that hold one channel each; `none` says that every file is an image.

    `planes` says that the user expects slices or frames.
    """
    folder = folder.absolute()
    paths, foreign = image_paths(folder, by_pattern=pattern is not None)
    found, paths = _described_by_companions(folder, paths)
    if pattern == "none":
        found += [(path, entry) for path in paths for entry in _entries_of(folder, path)]
    elif paths:
        found += _joined(folder, paths, pattern, planes)
    entries = _labelled(folder, found, keep_planes=pattern == "none") if found else []
    unread = "icvit does not read its format, and its folder has no other image. Convert it to OME-TIFF."
    return entries + [Entry(path, (File(f"{folder}/{path}"),), fault=f"{folder}/{path}: {unread}") for path in foreign]


def _described_by_companions(folder: Path, paths: list[str]) -> tuple[Found, list[str]]:
    """Those images, and the other paths."""
    companions = [path for path in paths if path.lower().endswith(ome_sets.COMPANION_SUFFIXES)]
    companions = [path for path in companions if in_ome_set(folder / path)]
    entries = {entry.id: entry for path in companions for entry in _members(folder, folder / path)}
    members = [origin for entry in entries.values() for origin in entry.origins if isinstance(origin, SetMember)]
    taken = {os.path.relpath(file, folder) for member in members for file in (member.metadata, *member.files)}
    return list(entries.items()), [path for path in paths if not taken or os.path.normpath(path) not in taken]


def _members(folder: Path, metadata: Path) -> list[Entry]:
    with blaming(metadata):
        firsts = ome_sets.first_files(metadata).items()
    members = (SetMember(str(first), str(metadata), tuple(map(str, files))) for first, files in firsts)
    return [Entry(Path(os.path.relpath(member.path, folder)).as_posix(), (member,)) for member in members]


def _entries_of(folder: Path, path: str) -> Iterator[Entry]:
    if not _is_store(folder, path):
        yield Entry(path, (File(f"{folder}/{path}"),))
        return
    with blaming(folder / path), left_out.counting() as reasons:
        images = ome_zarr.specimens(folder / path)
    for reason, count in reasons.items():
        say(f"Passed over {count:,} {reason} in {path}.")
    left_out.note(reasons)
    for image, well in images.items():
        group, columns = (f"{path}/{well}", {"plate": path, "well": well}) if well else (None, {})
        yield Entry(image.relative_to(folder).as_posix(), (File(str(image)),), group=group, columns=columns)


def _is_store(folder: Path, path: str) -> bool:
    return not path.lower().endswith(image_suffixes()) and (folder / path).is_dir()


def _joined(folder: Path, paths: list[str], pattern: str | None, planes: bool) -> Found:
    """An entry for each image, whose channels, slices and frames may be files of their own."""
    images = _images(folder, paths, pattern)
    if pattern is None:
        with left_out.counting():  # what the files hold is counted when they are surveyed
            if not planes and len(images) < len(paths) and _are_only_numbered(folder, paths, images.values()):
                images = {path: _Image(path, {}, {"": {Spot(path, (), ()): path}}) for path in paths}
            _check_not_one_file_per_channel(folder, [min(image.files[""].items())[1] for image in images.values()])
    counts = Counter(channel for image in images.values() for channel in image.files)
    usual = {channel for channel, count in counts.items() if 2 * count >= len(images)}
    stacked = [files for image in images.values() for files in image.files.values() if len(files) > 1]
    found: Found = []
    spare: list[str] = []
    for key, image in images.items():
        if pattern is None and len(image.files[""]) == 1:
            entries = list(_entries_of(folder, image.path))
        else:
            entries = [_joined_entry(folder, image, usual, spare)]
        found += [(key if stacked else image.path, entry) for entry in entries]
    passing_over(sorted(spare), bool, "projections beside their slices, and files of unfinished last frames")
    if stacked:
        say(
            f"Files such as {' and '.join(list(stacked[0].values())[-2:])} are read as the slices or frames of one "
            "image. If each file is an image, pass --pattern none."
        )
    return found


def _are_only_numbered(folder: Path, paths: list[str], images: Iterable[_Image]) -> bool:
    """In control/cell_t1.tif and treated/cell_t1.tif, the number may count cells."""
    series = [list(image.files[""].values()) for image in images]
    within_folders = all(len({path.rpartition("/")[0] for path in files}) == 1 for files in series)
    return within_folders and patterns.seem_counted_in_classes(paths) and not seem_planes(folder, series)


def _joined_entry(folder: Path, image: _Image, usual: set[str], spare: list[str]) -> Entry:
    """Files that it does not need are added to `spare`."""
    names = sorted(image.files, key=natural_order)
    grids, fault = {name: [[min(image.files[name].items())[1]]] for name in names}, None
    files = {path for name in names for path in image.files[name].values()}
    try:
        require(usual <= set(names), f"its image has no file for {', '.join(sorted(usual - set(names)))}. Add it.")
        if len(files) > len(names):
            grids = stacks.arrange(image.files)
            spare += files - {path for grid in grids.values() for slices in grid for path in slices}
    except UserError as error:
        fault = f"{folder}/{grids[names[0]][0][0]}: {error}"
    return Entry(
        id=";".join(grids[name][0][0] for name in names),
        origins=tuple(_origin(folder, grids[name]) for name in names),
        channels=tuple(filter(None, names)),
        columns=image.columns,
        fault=fault,
    )


def _images(folder: Path, paths: list[str], pattern: str | None) -> dict[str, _Image]:
    """By their paths without the channel, slice and frame."""
    images: dict[str, _Image] = {}
    wells, counted = stacks.Wells(paths), functools.cache(lambda: patterns.only_counted(paths))
    described: dict[str, bool] = {}
    named = stacks.named_folders({path.rpartition("/")[0] for path in paths})
    for path, match in _matches(folder, paths, pattern).items():
        own, cut = (patterns.column_spans(match), patterns.channel_spans(match)) if match else ({}, [])
        channel = (match.groupdict().get("channel") or "") if match else ""
        spot, whole = stacks.find_spot(path, own, cut, wells, named), stacks.without(path, cut)
        if spot.t or spot.z:
            if spot.image not in described:  # by metadata, which comes before names
                described[spot.image] = _is_store(folder, path) or in_ome_set(folder / path)
            taken = spot.image in images and spot in images[spot.image].files.get(channel, ())  # as by z1 and z01
            if described[spot.image] or taken or (re.search(r"(^|/)T\d/", path) and counted()):  # T1/0.png is a class
                spot = Spot(whole, (), ())
        if spot.image not in images:
            images[spot.image] = _Image(whole, patterns.captured_columns(match) if match else {})
        images[spot.image].files.setdefault(channel, {})[spot] = path
    return images


def _matches(folder: Path, paths: list[str], pattern: str | None) -> dict[str, re.Match[str] | None]:
    if pattern is None:
        return dict.fromkeys(paths)
    groups = patterns.group_files(paths, patterns.compile_pattern(pattern)).values()
    require(groups, f"No file in {folder} fits --pattern {pattern}. They have names such as {paths[0]}.")
    matches: dict[str, re.Match[str] | None] = {match.string: match for group in groups for match in group.values()}
    passing_over(paths, lambda path: path not in matches, "files that --pattern does not take")
    return matches


def _origin(folder: Path, frames: list[list[str]]) -> File:
    paths = tuple(tuple(f"{folder}/{path}" for path in slices) for slices in frames)
    return Stack(paths[0][0], paths) if len(paths) * len(paths[0]) > 1 else File(paths[0][0])


def _check_not_one_file_per_channel(folder: Path, paths: list[str]) -> None:
    for reading in patterns.likely_readings(paths):
        files = reading.images[0]
        across_splits = len({_place(file.rpartition("/")[0])[0] for file in files}) > 1
        if not across_splits and seem_channels(folder, reading):
            raise UserError(
                f"{folder} looks like one file per channel ({', '.join(files[:3])}). Pass `icvit shards` --pattern "
                f"{shlex.quote(reading.pattern)} to join such files, or --pattern none if each is an image."
            )


def _labelled(folder: Path, found: Found, keep_planes: bool) -> list[Entry]:
    """The label is the first level of folders that tells images apart, or else the last."""
    places = {parent: _place(parent) for parent in {path.rpartition("/")[0] for path, _ in found}}
    planes = {name for _, names in places.values() for name in names if stacks.PLANE_FOLDER.fullmatch(name)}
    planes -= stacks.named_folders(places)
    if len(planes) > 1 and not keep_planes:
        say(
            f"Folders such as {min(planes)} hold slices or frames, and give no labels. If they do, pass --pattern none."
        )
        places = {key: (split, [n for n in names if n not in planes]) for key, (split, names) in places.items()}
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
