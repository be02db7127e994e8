"""Every header is read before any pixel, to settle the set's channels and find the images that do not fit."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from icvit.console import progress
from icvit.errors import UserError, require
from icvit.packing import left_out
from icvit.packing.entries import Entry
from icvit.packing.meaning import ALPHA
from icvit.packing.options import Options
from icvit.packing.origins import File, Origin, identities
from icvit.packing.parallel import in_parallel
from icvit.packing.reader import Header, open_images
from icvit.packing.readers.base import readers

IMAGES_PER_TASK = 256

Origins = tuple[Origin, ...]


@dataclass(frozen=True)
class Layout:
    """What the images of a set have in common."""

    found: list[str]  # channel names in the files or the listing
    kept: list[str]  # those of them that are packed, in order
    names: list[str]  # what these are called in the shards
    file_dtype: str
    dtype: str
    colours: str | None = None  # as in a header. The first release did not record it
    stated: list[str] = field(default_factory=list)  # what the files call `found`, where a listing names them
    conversions: list[str] = field(default_factory=list)  # those of any header
    chosen: bool = False  # `--channels` chose among `found`, if only all of them

    def channel_order(self, entry: Entry, header: Header) -> tuple[int, ...]:
        """Where the set's channels lie in this image."""
        own = channel_names(entry, header)
        if set(own) == set(self.found) and self.stated and sorted(header.channels) == sorted(self.stated):
            own = tuple(self.found[self.stated.index(name)] for name in header.channels)  # w1 may be another day's w2
        if self.colours is None and not entry.channels and self.found == [f"c{index}" for index in range(len(own))]:
            own = tuple(self.found)  # the first release read fewer formats' names
        self._check_values(header)
        selecting = self.chosen or (self.kept == self.names and self.kept != self.found)
        remedy = "Name them in a manifest's `channels` column, or pack it as a set of its own."
        if header.part:
            remedy = (
                f"That is its series {header.part}. Choose channels that all have with --channels, or choose series in "
                "a table with the columns FileName_X and Series_X."
            )
        if ALPHA in self.conversions and abs(len(own) - len(self.found)) == 1:
            remedy = "The last plane looks like transparency in some images. If it is a channel, pass --as-stored."
        require(
            set(self.kept) <= set(own) and (selecting or len(own) == len(self.found)),
            f"it has {len(own)} channels ({', '.join(own)}) where the set has {len(self.found)} "
            f"({', '.join(self.found)}). {remedy}",
        )
        return tuple(own.index(name) for name in self.kept)

    def _check_values(self, header: Header) -> None:
        require(
            self.colours in (None, header.colours),
            f"its numbers are coded by {header.colours or 'no palette, colour space or scale'} and the set's by "
            f"{self.colours or 'none'}. Save all alike, or pass --as-stored if only the numbers count.",
        )
        scaled = " (A stated scale and offset are applied, which gives floats.)" if header.floats else ""
        require(
            header.dtype == self.file_dtype,
            f"it holds {header.dtype} where the set holds {self.file_dtype}, so its values would be on another scale. "
            f"Convert it, or pack it as a set of its own.{scaled}",
        )
        require(
            not header.floats or np.dtype(self.dtype).kind == "f",
            f"its mask, offset or differing nodata values need floats, and the set holds {self.dtype}. Pack all "
            "images again with --overwrite.",
        )


@dataclass(frozen=True)
class Survey:
    headers: dict[Origins, tuple[Header, ...]]
    failures: dict[Origins, str]
    files: dict[Origins, tuple[int, ...]]  # the identities of those that could be read
    left_out: Counter[str] = field(default_factory=Counter)  # of what the files hold, by reason


def survey(entries: Sequence[Entry], options: Options, workers: int | None) -> Survey:
    readers()  # a plugin that cannot be imported is no fault of the images
    images = list(dict.fromkeys(entry.origins for entry in entries if not entry.fault))
    tasks = [images[start : start + IMAGES_PER_TASK] for start in range(0, len(images), IMAGES_PER_TASK)]
    found = Survey({}, {}, {})
    with progress("Reading headers", len(images)) as advance:
        for part in in_parallel(partial(_read_headers, options=options), tasks, workers):
            found.headers.update(part.headers)
            found.failures.update(part.failures)
            found.files.update(part.files)
            found.left_out.update(part.left_out)
            advance(len(part.headers) + len(part.failures))
    keep_each_image_once(found, images)
    return found


def keep_each_image_once(found: Survey, images: Sequence[Origins]) -> None:
    """Any file of a set stands for its image, unless the first file or an earlier one is listed too."""
    later = {
        origins: first for origins, headers in found.headers.items() if headers and (first := headers[0].begins_in)
    }
    files = (origin for origins in images for origin in origins if later and isinstance(origin, File))
    taken = {os.path.normpath(file.path) for file in files}
    for origins, first in later.items():
        if os.path.normpath(first) in taken:
            found.headers[origins] = ()
            found.left_out["files of an image that begins in another file"] += 1
        taken.add(os.path.normpath(first))


def _read_headers(images: Sequence[Origins], options: Options) -> Survey:
    found = Survey({}, {}, {})
    shared: dict[tuple[Header, ...], tuple[Header, ...]] = {}  # most headers are equal, and then take no memory
    for origins in images:
        try:
            with left_out.counting() as reasons, open_images(origins, options) as opened:
                headers = tuple(image.header for image in opened)
            found.left_out.update(reasons)
            found.headers[origins] = shared.setdefault(headers, headers)
            # Whole images and tiles are known by their pixels, but crops of two copies may lie anywhere.
            found.files[origins] = tuple(key for origin in origins for key in identities(origin, bool(options.crop)))
        except (UserError, OSError) as error:
            found.failures[origins] = str(error)
    return found


def common_layout(entries: Sequence[Entry], found: Survey, options: Options) -> Layout | None:
    """The channels and type that most images have, or None if no image could be read."""
    votes: Counter[tuple[tuple[str, ...], str, str]] = Counter()
    stated: dict[tuple[str, ...], tuple[str, ...]] = {}
    floats: dict[str, str | None] = {}
    conversions: set[str] = set()
    for entry in entries:
        for header in found.headers.get(entry.origins, ()):
            listed = _names_if_they_fit(entry, header) or _own_names(header)
            votes[listed, header.dtype, header.colours] += 1
            stated.setdefault(listed, header.channels)
            floats[header.dtype] = header.floats or floats.get(header.dtype)
            conversions.update(header.conversions)
    if not votes:
        return None
    (common, dtype, colours), _ = votes.most_common(1)[0]
    names = options.channels or list(common)
    selecting = set(names) <= set(common)
    require(
        selecting or len(names) == len(common),
        f"--channels gives {len(names)} names and the images have {len(common)} channels ({', '.join(common)}). "
        "Name them all, or choose among these names.",
    )
    require(
        selecting or not _moves_a_name(names, common),
        f"--channels {','.join(names)} would give one channel the name of another ({', '.join(common)}). "
        "Rename them in this order, or choose among these names.",
    )
    stored = "float32" if "mean" in options.reduce.values() else floats[dtype] or dtype
    own = list(stated[common]) if len(set(stated[common]) - {""}) == len(common) else []
    kept, chosen = names if selecting else list(common), selecting and bool(options.channels)
    return Layout(list(common), kept, names, dtype, stored, colours, own, sorted(conversions), chosen)


def channel_names(entry: Entry, header: Header) -> tuple[str, ...]:
    names = _names_if_they_fit(entry, header)
    if not names:
        raise UserError(
            f"it is listed with the channels {', '.join(entry.channels)} but has {len(header.channels)} "
            f"({', '.join(_own_names(header))}). List one name for each, in this order."
        )
    return names


def _names_if_they_fit(entry: Entry, header: Header) -> tuple[str, ...]:
    """The listing's names, or else the file's."""
    own, listed = _own_names(header), entry.channels
    if not listed:
        return own
    if len(listed) == len(own):
        return () if _moves_a_name(listed, header.channels) else listed
    if len(listed) == len(header.channels_by_origin):
        files = zip(listed, header.channels_by_origin, strict=True)
        return tuple(name if count == 1 else f"{name}_{index}" for name, count in files for index in range(count))
    return ()


def _own_names(header: Header) -> tuple[str, ...]:
    names = [name or f"c{index}" for index, name in enumerate(header.channels)]
    repeated = len(set(names)) < len(names)  # as DAPI is, in every cycle of a multiplexed scan
    return tuple(f"{name}_{index}" if repeated and names.count(name) > 1 else name for index, name in enumerate(names))


def _moves_a_name(new: Sequence[str], old: Sequence[str]) -> bool:
    """Whatever the case: `red,nir` for a file's `NIR, Red` means to choose, and would swap them."""
    known = [name.casefold() for name in old]
    return any(name != before and name in known for name, before in zip(map(str.casefold, new), known, strict=True))
