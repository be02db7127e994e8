"""Safetensors files with a versioned JSON header: the container of checkpoints and exports."""

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from icvit import __version__
from icvit.errors import UserError, require
from icvit.files import atomic, check_format

FORMAT_VERSION = 1


class DamagedFileError(UserError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged or is not a safetensors file ({cause}). Copy it again.")


def write(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    stamped = {"format_version": FORMAT_VERSION, "icvit_version": __version__, **header}
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    checksums = {name: _checksum(tensor) for name, tensor in on_host.items()}
    with atomic(path) as partial:
        partial.touch()
        permissions = partial.stat().st_mode  # by the user's umask; safetensors would let only the owner read
        try:
            save_file(on_host, partial, {"format": "pt", "icvit": json.dumps(stamped), "crc32": json.dumps(checksums)})
        except SafetensorError as error:
            raise UserError(
                f"Could not write {path} ({error}). Free some space, then run the command again."
            ) from error
        partial.chmod(permissions)


def read_header(path: Path) -> dict[str, Any]:
    with _open(path) as file:
        metadata = file.metadata() or {}
        require("icvit" in metadata, f"{path} was not written by icvit. Give a run or an export.")
        header: dict[str, Any] = json.loads(metadata["icvit"])
    check_format(path, header["format_version"], FORMAT_VERSION)
    return header


def read_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it. The others are not read."""
    return {name.removeprefix(prefix): tensor for name, tensor in _verified(path, prefix)}


def is_sound(path: Path) -> bool:
    try:
        read_header(path)
        for _ in _verified(path, ""):
            pass
    except DamagedFileError:
        return False
    return True


def digest(tensors: Mapping[str, Tensor], about: str) -> str:
    """Changes with any tensor, and with what is said `about` them."""
    found = hashlib.sha256(about.encode())
    for name, tensor in sorted(tensors.items()):
        found.update(name.encode())
        found.update(tensor.flatten().view(torch.uint8).numpy().data)
    return found.hexdigest()[:16]


def _verified(path: Path, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Safetensors itself notices only a file that was cut. Files of other programs have no checksums."""
    with _open(path) as file:
        checksums = json.loads((file.metadata() or {}).get("crc32", "{}"))
        for name in file.keys():  # noqa: SIM118 (not a dict)
            if name.startswith(prefix):
                tensor = file.get_tensor(name)
                if checksums and checksums.get(name) != _checksum(tensor):
                    raise DamagedFileError(path, f"{name} fails its checksum")
                yield name, tensor


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, json.JSONDecodeError) as error:
        raise DamagedFileError(path, error) from error
