"""`icvit inspect`: tell shards, runs and weights apart, and describe them. Only the last two need torch."""

from pathlib import Path
from typing import Any

from icvit.commands.inspect_shards import inspect_shards, print_shards
from icvit.errors import UserError, require
from icvit.weights.kinds import kind_of


def inspect(path: str | Path, *, checksums: bool = False, sheet: str | Path | None = None) -> dict[str, Any]:
    """A description whose `kind` is `shards`, `run` or `weights`."""
    local = Path(path).expanduser()
    if not ((kind := kind_of(local)) or str(path).startswith("hf:")):
        if record := min(local.glob("*/run.json"), default=None):  # as a sweep leaves them
            raise UserError(f"{path} is a folder of runs. Name one, such as {record.parent}.")
        return {"kind": "shards", **inspect_shards(path, checksums=checksums, sheet=sheet)}
    require(not (checksums or sheet), f"--checksums and --sheet are for shards, and {path} holds a model.")
    from icvit.commands.inspect_run import inspect_run
    from icvit.commands.inspect_weights import inspect_weights

    return {"kind": "run", **inspect_run(local)} if kind == "run" else {"kind": "weights", **inspect_weights(path)}


def print_report(report: dict[str, Any]) -> None:
    if report["kind"] == "shards":
        print_shards(report)
        return
    from icvit.commands.inspect_run import print_run
    from icvit.commands.inspect_weights import print_weights

    (print_run if report["kind"] == "run" else print_weights)(report)
