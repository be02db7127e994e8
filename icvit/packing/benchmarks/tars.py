"""WebDataset tars that others wrote. Only images, `.cls` and `.json` members are read, so never a pickle."""

import json
import re
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from icvit.errors import require
from icvit.packing import limits
from icvit.packing.entries import Entry
from icvit.packing.listings.walk import natural_order
from icvit.packing.origins import File, blaming
from icvit.packing.readers.base import Raster, image_suffixes
from icvit.packing.splits import split_named

MAX_TEXT_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class Member:
    tar: File
    name: str
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.tar}, member {self.name}"

    def stamp(self) -> str:
        return self.tar.stamp()

    def read(self, limit: int) -> bytes:
        require(self.size <= limit, f"{self.name} is above the limit of {limit >> 20} MiB. Unpack the tar instead.")
        with Path(self.tar.path).open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)

    @contextmanager
    def open(self) -> Iterator[list[Raster]]:
        """Through a temporary copy, which every reader of files can open."""
        with tempfile.NamedTemporaryFile(prefix="icvit-") as copy:
            copy.write(self.read(limits.DECODED_BYTES))
            copy.flush()
            with File(copy.name).open() as rasters:
                yield rasters


def list_tars(source: Path) -> list[tuple[str, list[Entry]]]:
    root, entries = source.parent if source.is_file() else source, []
    tars = [source] if source.is_file() else sorted(source.rglob("[!.]*.tar"))
    require(tars, f"{source} holds no .tar files. Name a tar or a folder of them, and gunzip compressed ones first.")
    for tar in tars:
        name = tar.relative_to(root).as_posix()
        with blaming(tar):
            entries += [_entry(name, key, members) for key, members in _samples(tar).items()]
    require(entries, f"The tars of {source} are empty. Download them again.")
    if any(entry.split for entry in entries):
        lacking = next((entry.id for entry in entries if not entry.split), None)
        require(not lacking, f"{lacking} has no split, though others have. Put train, val or test in its tar's name.")
    return [("", entries)]


def _samples(tar: Path) -> dict[str, dict[str, Member]]:
    """Members by key and extension. A key ends at the first dot of the file's name."""
    samples: dict[str, dict[str, Member]] = defaultdict(dict)
    whole = File(str(tar.absolute()))
    with tar.open("rb") as file:
        require(file.read(2) != b"\x1f\x8b", "it is compressed, so members cannot be read singly. Run gunzip on it.")
        file.seek(0)
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for info in archive:
                stem, dot, extension = info.name.rpartition("/")[2].partition(".")
                if info.isfile() and stem and dot:
                    members = samples[info.name.removesuffix(dot + extension)]
                    require(extension not in members, f"it holds {info.name} twice. Give each sample its own key.")
                    members[extension] = Member(whole, info.name, info.offset_data, info.size)
            file.seek(archive.offset)  # tarfile takes a cut or damaged header for the end
            require(file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE), "it is cut short. Download it again.")
    return samples


def _entry(tar: str, key: str, members: dict[str, Member]) -> Entry:
    images = sorted((name for name in members if f".{name.lower()}".endswith(image_suffixes())), key=natural_order)
    about = json.loads(members["json"].read(MAX_TEXT_BYTES)) if "json" in members else {}
    cells = {name: _text(value) for name, value in about.items()} if isinstance(about, dict) else {}
    label = members["cls"].read(MAX_TEXT_BYTES).decode().strip() if "cls" in members else cells.pop("label", None)
    stated = cells.pop("split", "")
    require(not stated or split_named(stated), f"the split of {key} is '{stated}'. Use train, val or test.")
    named = [split for word in re.findall("[A-Za-z]+", tar) if (split := split_named(word))]
    channels = tuple(name.partition(".")[0] for name in images)
    return Entry(
        id=f"{tar}/{key}",
        origins=tuple(members[name] for name in images),
        label=label or None,
        split=split_named(stated) or (named[-1] if named else None),
        group=cells.pop("group", None) or None,
        channels=channels if len(images) > 1 else (),
        columns=cells,
        fault=None if images else f"{tar}: {key} has no TIFF, PNG, JPEG or npy member, only {', '.join(members)}.",
    )


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ";".join(map(_text, value))
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)
