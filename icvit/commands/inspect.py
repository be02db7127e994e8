"""`icvit inspect`: tell shards, runs and weights apart, and describe them. Only the last two need torch."""

from pathlib import Path
from typing import Any

from icvit.commands.inspect_shards import inspect_shards, print_shards
from icvit.errors import UserError, require

WEIGHTS_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin")


def inspect(path: str | Path, *, checksums: bool = False, sheet: str | Path | None = None) -> dict[str, Any]:
    """A description whose `kind` is `shards`, `run` or `weights`."""
    local = Path(path).expanduser()
    is_run = (local / "run.json").is_file()
    if not (is_run or _is_weights(str(path), local)):
        if record := min(local.glob("*/run.json"), default=None):  # as a sweep leaves them
            raise UserError(f"{path} is a folder of runs. Name one, such as {record.parent}.")
        return {"kind": "shards", **inspect_shards(path, checksums=checksums, sheet=sheet)}
    require(not (checksums or sheet), f"--checksums and --sheet are for shards, and {path} holds a model.")
    from icvit.commands.inspect_run import inspect_run
    from icvit.commands.inspect_weights import inspect_weights

    return {"kind": "run", **inspect_run(local)} if is_run else {"kind": "weights", **inspect_weights(path)}


def _is_weights(address: str, local: Path) -> bool:
    inside = any((local / name).is_file() for name in ("model.safetensors", "pytorch_model.bin", "icvit.json"))
    return inside or address.startswith("hf:") or (local.suffix in WEIGHTS_SUFFIXES and not local.is_dir())


def print_report(report: dict[str, Any]) -> None:
    if report["kind"] == "shards":
        print_shards(report)
        return
    from icvit.commands.inspect_run import print_run
    from icvit.commands.inspect_weights import print_weights

    (print_run if report["kind"] == "run" else print_weights)(report)
