"""The scores that `icvit eval` left beside some weights."""

from pathlib import Path
from typing import Any

from icvit.weights.sidecar import read_json
from icvit.weights.store import Weights


def saved_scores(weights: Weights, *other_folders: Path) -> list[dict[str, Any]]:
    """Only those of these very weights: a run may have trained on since it was scored."""
    folders = (Path(weights.address).expanduser(), *other_folders)
    files = {file.name: file for folder in folders for file in folder.glob("scores/*.json")}
    scores = (read_json(files[name]) for name in sorted(files))
    own = [score for score in scores if score.get("weights_fingerprint") == weights.fingerprint and "accuracy" in score]
    return own + [score | score["partial"] for score in own if "partial" in score]
