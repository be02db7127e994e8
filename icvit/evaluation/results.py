"""Results kept beside the weights that gave them, where the report and the model card find them."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from icvit import config as configs
from icvit import distributed
from icvit.console import say
from icvit.evaluation.config import EvalConfig
from icvit.files import check_format, write_text
from icvit.packing.entries import digest
from icvit.targets.measures import headlines
from icvit.weights.kinds import kind_of
from icvit.weights.sidecar import read_json
from icvit.weights.store import Weights

FORMAT_VERSION = 1
UNTOLD = ("batch_size", "channels", "partial", "model")  # they do not change a score, or have a column of their own


def scores_folder(weights: Weights) -> Path | None:
    """In a run or an export. Other projects' folders are left alone."""
    folder = Path(weights.address).expanduser()
    return folder / "scores" if folder.is_dir() and kind_of(folder) in ("run", "icvit") else None


def save_result(result: dict[str, Any], weights: Weights, config: EvalConfig) -> None:
    """The same protocol, data and settings give the same name, so a later step's score replaces an earlier one's."""
    if distributed.rank() or (folder := scores_folder(weights)) is None:
        return
    settings = {key: value for key, value in asdict(config).items() if key not in ("workers", "cache", "compile")}
    source = re.sub(r"[^\w.-]", "_", result["source"])[:80]
    mark = digest(_without_unused(settings), result.get("channels"), result["data_fingerprint"])[:8]
    stored = json.dumps({"format_version": FORMAT_VERSION, **result, "settings": settings})
    try:
        write_text(folder / f"{result['protocol']}-{source}-{result['split']}-{mark}.json", stored)
    except OSError as error:
        say(f"The result is not saved in {folder} ({error.strerror}).")


def _without_unused(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings that came after the first release enter a score's name only where they are used."""
    given = {key: value for key, value in settings["input"].items() if key != "rgb"}
    return {key: value for key, value in settings.items() if key != "model" and (value or key != "label")} | {
        "input": given
    }


def saved_scores(weights: Weights, *other_folders: Path) -> list[dict[str, Any]]:
    """Only those of these very weights, as a run may have trained on since. Each gains its `changed_settings`."""
    folders = (Path(weights.address).expanduser(), *other_folders)
    files = {file.name: file for folder in folders for file in folder.glob("scores/*.json")}
    scores = []
    for _, file in sorted(files.items()):
        score = read_json(file)  # it may be the user's own, such as the output of --json
        if "format_version" in score and headlines(score) and score.get("weights_fingerprint") == weights.fingerprint:
            check_format(file, score["format_version"], FORMAT_VERSION)
            scores.append(score | {"changed_settings": _changed(score["settings"])})
    return scores


def _changed(settings: dict[str, Any]) -> str:
    defaults, used = configs.flatten(EvalConfig()), configs.flatten(configs.restore(EvalConfig, settings))
    return " ".join(
        f"{key}={value}"
        for key, value in used.items()
        if value != defaults[key] and key.partition(".")[0] not in UNTOLD
    )
