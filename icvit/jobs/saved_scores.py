"""The scores that `icvit eval` left beside some weights, for their model card and report."""

from pathlib import Path
from typing import Any

from icvit import config as configs
from icvit.evaluation.config import EvalConfig
from icvit.files import check_format
from icvit.jobs.scores import FORMAT_VERSION
from icvit.weights.sidecar import read_json
from icvit.weights.store import Weights

UNTOLD = ("batch_size", "channels", "partial")  # they do not change a score, or have a column of their own


def saved_scores(weights: Weights, *other_folders: Path) -> list[dict[str, Any]]:
    """Only those of these very weights, as a run may have trained on since. Each gains its `changed_settings`."""
    folders = (Path(weights.address).expanduser(), *other_folders)
    files = {file.name: file for folder in folders for file in folder.glob("scores/*.json")}
    scores: list[dict[str, Any]] = []
    for _, file in sorted(files.items()):
        if (score := read_json(file)).get("weights_fingerprint") == weights.fingerprint:
            check_format(file, score["format_version"], FORMAT_VERSION)
            score["changed_settings"] = _changed(score["settings"])
            scores += [score, score | score["partial"]] if "partial" in score else [score]
    return scores


def _changed(settings: dict[str, Any]) -> str:
    defaults, used = configs.flatten(EvalConfig()), configs.flatten(configs.restore(EvalConfig, settings))
    return " ".join(f"{key}={value}" for key, value in used.items() if value != defaults[key] and key not in UNTOLD)
