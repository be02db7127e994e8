"""Telling what kind of weights a path holds, without importing torch."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from icvit.weights.sidecar import read_json, read_sidecar

EXPORT_FILE, CONFIG = "model.safetensors", "config.json"
CHECKPOINT_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin")


def kind_of(place: Path) -> str | None:
    """`run`, a format of `icvit export`, `checkpoint` for another project's file, or None."""
    if (place / "run.json").is_file():
        return "run"
    if _is_ours(place) or _is_ours(place / EXPORT_FILE):
        return "icvit"
    if sidecar := read_sidecar(place):
        return str(sidecar["format"])
    if any(place.glob("model*.safetensors")) or any(place.glob("pytorch_model*.bin")):
        return "transformers" if (place / CONFIG).is_file() else "checkpoint"
    return "checkpoint" if place.suffix in CHECKPOINT_SUFFIXES and not place.is_dir() else None


def is_described(folder: Path) -> bool:
    """Whether other files in the folder say what its model.safetensors holds."""
    return bool(read_sidecar(folder)) or ((folder / CONFIG).is_file() and "model_type" in read_json(folder / CONFIG))


def _is_ours(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return "icvit" in (file.metadata() or {})
    except (SafetensorError, OSError):  # reading its tensors will name any damage
        return False
