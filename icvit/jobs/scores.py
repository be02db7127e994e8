"""Results kept beside the weights that gave them, where `icvit report` finds them."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from icvit import distributed, tensorfile
from icvit.console import say
from icvit.data.packing.entries import digest
from icvit.errors import UserError
from icvit.evaluation.config import EvalConfig
from icvit.files import write_text
from icvit.training.run import Run
from icvit.weights.store import EXPORT_FILE, Weights

FORMAT_VERSION = 1


def about_weights(weights: Weights) -> dict[str, Any]:
    return {"weights": weights.address, "weights_fingerprint": weights.fingerprint, "step": weights.step}


def scores_folder(weights: Weights) -> Path | None:
    """In a run or an export. Other projects' folders are left alone."""
    folder = Path(weights.address).expanduser()
    try:
        return folder / "scores" if Run(folder).exists() or tensorfile.read_header(folder / EXPORT_FILE) else None
    except (OSError, UserError):
        return None


def save_result(result: dict[str, Any], weights: Weights, config: EvalConfig) -> None:
    """The same protocol, data and settings give the same name, so a later step's score replaces an earlier one's."""
    if distributed.rank() or (folder := scores_folder(weights)) is None:
        return
    settings = {key: value for key, value in asdict(config).items() if key not in ("workers", "cache", "compile")}
    source = re.sub(r"[^\w.-]", "_", result["source"])[:80]
    mark = digest(settings, result.get("channels"), result["data_fingerprint"])[:8]
    stored = json.dumps({"format_version": FORMAT_VERSION, **result, "settings": settings})
    try:
        write_text(folder / f"{result['protocol']}-{source}-{result['split']}-{mark}.json", stored)
    except OSError as error:
        say(f"The result is not saved in {folder} ({error.strerror}).")
