"""icvit.json: in every export, the model's description for readers that do not have icvit."""

import hashlib
import json
from pathlib import Path
from typing import Any

from icvit import __version__
from icvit.errors import UserError, require
from icvit.files import check_format

SIDECAR = "icvit.json"
FORMAT_VERSION = 1


def write_sidecar(folder: Path, description: dict[str, Any], library: str, fingerprint: str) -> None:
    """After the folder's other files, which it lists."""
    files = {file.name: checksum(file) for file in sorted(folder.iterdir())}
    about = {"format_version": FORMAT_VERSION, "icvit_version": __version__, "format": library}
    content = about | {"fingerprint": fingerprint, "description": description, "files": files}
    (folder / SIDECAR).write_text(json.dumps(content, indent=1), encoding="utf-8")


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_sidecar(folder: Path) -> dict[str, Any]:
    """Empty if the folder has none."""
    path = folder / SIDECAR
    if not path.is_file():
        return {}
    content = read_json(path)
    require({"format_version", "format", "fingerprint", "description"} <= content.keys(), f"{path} is not icvit's.")
    check_format(path, content["format_version"], FORMAT_VERSION)
    return content


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Copy it again.") from error
