"""The files and windows that an image's pixels are read from."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from icvit.errors import UserError, require
from icvit.packing.readers import sidecars
from icvit.packing.readers.base import Raster, Reader, image_suffixes, readers

HEAD_BYTES = 64
# Some begin as a TIFF or a JPEG does, but with an overview or a preview in the place of their image.
OTHER_FORMATS = (
    *(".vsi", ".ets", ".mrxs", ".vms", ".isyntax", ".oib", ".oir", ".ims", ".zvi", ".dv", ".ics", ".mrc"),
    *(".dcm", ".nii", ".nii.gz", ".nrrd", ".fits", ".hdf", ".h5", ".hdf5", ".he5", ".nc", ".img", ".sid", ".ecw"),
    *(".dng", ".cr2", ".nef", ".arw", ".heic", ".avif", ".jxl", ".psd", ".pgm", ".ppm", ".npz"),
    *(".lof", ".oif", ".sldy", ".dm3", ".dm4", ".bil", ".bsq", ".bip", ".ntf", ".exr", ".zarr.zip", ".ozx"),
)


class Origin(Protocol):
    """A file, or a part of one such as a row or a member. It is hashable, is sent to workers, and `str` names it."""

    def open(self) -> AbstractContextManager[list[Raster]]:
        """The images it holds, from headers alone."""

    def stamp(self) -> str:
        """Changes when the content does, and is quick to get."""


@dataclass(frozen=True, slots=True)
class File:
    """An image file or an OME-Zarr folder. Its content says which format it has, whatever its name."""

    path: str  # absolute

    def __str__(self) -> str:
        return self.path

    def stamp(self) -> str:
        path = Path(self.path)
        try:
            files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else sidecars.stamped(self.path)
            return ",".join(f"{status.st_size}:{status.st_mtime_ns}" for status in map(os.stat, files))
        except (OSError, ValueError):  # opening it will say why
            return "unreadable"

    def part(self) -> str:
        """Which of the file's series this is, where they may be dealt to different splits."""
        return ""

    def open(self) -> AbstractContextManager[list[Raster]]:
        path = Path(self.path)
        require(
            path.is_file() or path.is_dir(),
            "there is no such file. Correct its path, or pass --remap OLD=NEW if it has moved.",
        )
        if reader := reader_of(path):
            return sidecars.with_sidecars(self.path, reader.open(path))
        require(path.stat().st_size, "it is empty. Copy it again.")
        raise UserError(
            f"it is in none of the formats {', '.join(each.name for each in readers())}. Convert it to OME-TIFF."
        )


def reader_of(path: Path) -> Reader | None:
    head, name = b"", path.name.lower()
    if not path.is_dir():
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
        if not head:
            return None
    foreign = head and name.endswith(OTHER_FORMATS) and not name.endswith(image_suffixes())
    found = next((reader for reader in readers() if reader.recognises(path, head)), None)
    return None if foreign and type(found).__module__.startswith("icvit.") else found


def identities(origin: Origin, by_content: bool) -> tuple[int, ...]:
    """A key that is equal for every path to one file and, `by_content`, another that is equal for its copies too."""
    place = os.path.realpath(origin.path) + origin.part() if isinstance(origin, File) else str(origin)
    hashes = [hashlib.sha256(ascii((place, origin.stamp())).encode())]
    if by_content and Path(place).is_file():
        with Path(place).open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256"))
    return tuple(int.from_bytes(found.digest()[:8]) for found in hashes)


class UnreadableError(UserError):
    """Its message names the file already."""


@contextmanager
def blaming(origin: object) -> Iterator[None]:
    """Name `origin` in any failure. Decoders raise every kind of exception on damaged input."""
    try:
        yield
    except UnreadableError:
        raise
    except UserError as error:
        raise UnreadableError(f"{origin}: {error}") from error
    except Exception as error:
        cause = str(error) or type(error).__name__
        raise UnreadableError(f"{origin}: it is damaged or unreadable ({cause}). Copy or save it again.") from error
