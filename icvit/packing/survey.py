"""Every header is read before any pixel, to settle the set's channels and find the images that do not fit."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from icvit.console import progress
from icvit.errors import UserError, require
from icvit.packing.entries import Entry
from icvit.packing.options import Options
from icvit.packing.origins import Origin, identities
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

    def channel_order(self, entry: Entry, header: Header) -> tuple[int, ...]:
        """Where the set's channels lie in this image."""
        own = channel_names(entry, header)
        require(
            header.dtype == self.file_dtype,
            f"it holds {header.dtype} where the set holds {self.file_dtype}, so its values would be on another scale. "
            "Convert it, or pack it as a set of its own.",
        )
        selecting = self.kept == self.names and self.kept != self.found
        require(
            set(self.kept) <= set(own) and (selecting or len(own) == len(self.found)),
            f"it has {len(own)} channels ({', '.join(own)}) where the set has {len(self.found)} "
            f"({', '.join(self.found)}). Name them in a manifest's `channels` column, or pack it as a set of its own.",
        )
        return tuple(own.index(name) for name in self.kept)


@dataclass(frozen=True)
class Survey:
    headers: dict[Origins, tuple[Header, ...]]
    failures: dict[Origins, str]
    files: dict[Origins, tuple[int, ...]]  # the identities of those that could be read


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
            advance(len(part.headers) + len(part.failures))
    return found


def _read_headers(images: Sequence[Origins], options: Options) -> Survey:
    found = Survey({}, {}, {})
    shared: dict[tuple[Header, ...], tuple[Header, ...]] = {}  # most headers are equal, and then take no memory
    for origins in images:
        try:
            with open_images(origins, options) as opened:
                headers = tuple(image.header for image in opened)
            found.headers[origins] = shared.setdefault(headers, headers)
            # Whole images and tiles are known by their pixels, but crops of two copies may lie anywhere.
            found.files[origins] = tuple(key for origin in origins for key in identities(origin, bool(options.crop)))
        except (UserError, OSError) as error:
            found.failures[origins] = str(error)
    return found


def common_layout(entries: Sequence[Entry], found: Survey, options: Options) -> Layout | None:
    """The channels and type that most images have, or None if no image could be read."""
    votes: Counter[tuple[tuple[str, ...], str]] = Counter()
    for entry in entries:
        for header in found.headers.get(entry.origins, ()):
            votes[_names_if_they_fit(entry, header) or _own_names(header), header.dtype] += 1
    if not votes:
        return None
    (common, dtype), _ = votes.most_common(1)[0]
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
    stored = "float32" if "mean" in options.reduce.values() else dtype
    return Layout(list(common), names if selecting else list(common), names, dtype, stored)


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
    return any(name != before and name in old for name, before in zip(new, old, strict=True))
