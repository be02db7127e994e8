"""Where pixels come from."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from icvit.errors import UserError, require
from icvit.packing.readers import arrays, ome_zarr, pictures, tiff
from icvit.packing.readers.base import Raster

IMAGE_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8", ".png", ".jpg", ".jpeg", ".jp2", ".npy")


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
        files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
        try:
            return ",".join(f"{status.st_size}:{status.st_mtime_ns}" for status in map(os.stat, files))
        except (OSError, ValueError):  # opening it will say why
            return "unreadable"

    @contextmanager
    def open(self) -> Iterator[list[Raster]]:
        path = Path(self.path)
        if path.is_dir():
            yield ome_zarr.open_zarr(path)
            return
        require(path.is_file(), "there is no such file. Correct its path, or pass --remap OLD=NEW if it has moved.")
        with path.open("rb") as file:
            magic = file.read(8)
        if magic.startswith((b"II", b"MM")):
            with tiff.open_tiff(path) as rasters:
                yield rasters
        elif magic.endswith(b"jP  "):
            with pictures.open_jpeg2000(path) as rasters:
                yield rasters
        elif magic.startswith(b"\x89PNG"):
            yield pictures.open_png(path)
        elif magic.startswith(b"\xff\xd8"):
            yield pictures.open_jpeg(path)
        elif magic.startswith(b"\x93NUMPY"):
            yield arrays.open_npy(path)
        else:
            kind = "not a TIFF, PNG, JPEG, JPEG 2000 or npy file. Convert it to OME-TIFF"
            raise UserError(f"it is {kind if magic else 'empty. Copy it again'}.")


def identities(origin: Origin, by_content: bool) -> tuple[int, ...]:
    """A key that is equal for every path to one file and, `by_content`, another that is equal for its copies too."""
    place = os.path.realpath(origin.path) if isinstance(origin, File) else str(origin)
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
