"""A run folder: config.yaml, run.json, metrics.jsonl and checkpoints."""

import json
import uuid
from pathlib import Path
from typing import Any

from torch import Tensor

from icvit import __version__, tensorfile
from icvit.errors import UserError
from icvit.files import check_format, write_text

FORMAT_VERSION = 1
KEPT_CHECKPOINTS = 2


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config_file = folder / "config.yaml"
        self.record_file = folder / "run.json"
        self.metrics_file = folder / "metrics.jsonl"
        self.log_folder = folder / "logs"
        self.damage_folder = folder / "damaged"

    def exists(self) -> bool:
        return self.record_file.is_file()

    def is_first_release(self) -> bool:
        """Such a run took its validation rows from train by another rule, and keeps them."""
        return self.exists() and "hold_out" not in self.record()

    def has_saved(self) -> bool:
        """Damaged checkpoints count too."""
        return any(self.folder.glob("checkpoints/step-*"))

    def owns(self, path: Path) -> bool:
        """Whether `path` may lie in the folder of a new run: hidden, or left by a start that was cut off."""
        started = self.metrics_file.exists() and self.metrics_file.stat().st_size == 0
        return path.name.startswith(".") or (started and path in (self.metrics_file, self.config_file, self.log_folder))

    def create(self, config_yaml: str, record: dict[str, Any]) -> None:
        """`record` is what a resume must find unchanged. It is written last, and marks the folder as a run."""
        stamp = {"format_version": FORMAT_VERSION, "icvit_version": __version__, "id": uuid.uuid4().hex[:12]}
        stamp["hold_out"] = "dealt"
        write_text(self.metrics_file, "")
        write_text(self.config_file, config_yaml)
        write_text(self.record_file, json.dumps(stamp | record, indent=1))

    def record(self) -> dict[str, Any]:
        try:
            record: dict[str, Any] = json.loads(self.record_file.read_bytes())
        except ValueError as error:
            raise UserError(f"{self.record_file} is damaged ({error}). Restore it, or use another --out.") from error
        check_format(self.record_file, record["format_version"], FORMAT_VERSION)
        return record

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted((self.folder / "checkpoints").glob("step-" + "[0-9]" * 9 + ".safetensors"))

    def checkpoint_of(self, step: int) -> Path:
        return self.folder / "checkpoints" / f"step-{step:09d}.safetensors"

    def last_step(self) -> int | None:
        """The steps taken by the newest checkpoint, if there is one."""
        checkpoints = self.checkpoints()
        return int(checkpoints[-1].stem.removeprefix("step-")) if checkpoints else None

    def save_checkpoint(self, step: int, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
        path = self.checkpoint_of(step)
        for pattern in (".step-*.safetensors.*.partial", ".tmp" + "[0-9A-Za-z]" * 6):  # ours, and safetensors' own
            for cut_off in path.parent.glob(pattern):  # by a kill; they take up room
                cut_off.unlink()
        tensorfile.write(path, tensors, {**header, "step": step})
        for old in self.checkpoints()[:-KEPT_CHECKPOINTS]:
            old.unlink()

    def damaged_samples(self) -> list[str]:
        return sorted(path.read_text(encoding="utf-8").strip() for path in self.damage_folder.glob("*.txt"))

    def metrics(self) -> list[dict[str, Any]]:
        lines = self.metrics_file.read_text(encoding="utf-8").split("\n") if self.metrics_file.exists() else [""]
        try:
            return [json.loads(line) for line in lines[:-1]]  # the last is empty, or was cut off by a kill
        except json.JSONDecodeError as error:
            raise UserError(f"{self.metrics_file} has a damaged line: {error.doc[:60]!r}. Delete that line.") from error

    def log(self, row: dict[str, Any]) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def forget_after(self, step: int) -> None:
        """Drop the rows of steps that are about to be trained again."""
        write_text(self.metrics_file, "".join(json.dumps(row) + "\n" for row in self.metrics() if row["step"] <= step))
