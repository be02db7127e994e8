"""Safetensors files with a versioned JSON header: the container of checkpoints and exports."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from icvit import __version__
from icvit.errors import UserError, require
from icvit.files import atomic, check_format

FORMAT_VERSION = 1


def write(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    stamped = {"format_version": FORMAT_VERSION, "icvit_version": __version__, **header}
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as partial:
        try:
            save_file(on_host, partial, {"format": "pt", "icvit": json.dumps(stamped)})
        except SafetensorError as error:
            raise UserError(
                f"Could not write {path} ({error}). Free some space, then run the command again."
            ) from error


def read_header(path: Path) -> dict[str, Any]:
    with _open(path) as file:
        metadata = file.metadata() or {}
    require("icvit" in metadata, f"{path} was not written by icvit. Give a run or an export.")
    header: dict[str, Any] = json.loads(metadata["icvit"])
    check_format(path, header["format_version"], FORMAT_VERSION)
    return header


def read_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it. The others are not read."""
    with _open(path) as file:
        names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118 (not a dict)
        return {name.removeprefix(prefix): file.get_tensor(name) for name in names}


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise UserError(f"{path} is damaged or is not a safetensors file ({error}). Copy it again.") from error
