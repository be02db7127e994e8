"""How far a run has come."""

from pathlib import Path
from typing import Any

import yaml

from icvit.console import stdout
from icvit.training.run import Run


def inspect_run(folder: Path) -> dict[str, Any]:
    run = Run(folder)
    record, steps = run.record(), yaml.safe_load(run.config_file.read_bytes())["steps"]
    latest = {name: value for row in run.metrics() for name, value in row.items()}
    return {
        "path": str(folder),
        "job": record["job"],
        "data": [name for name, _ in record["data"]],
        "state": "finished" if run.last_step() == steps else "unfinished",
        "step": latest.pop("step", 0),
        "steps": steps,
        "checkpoint_step": run.last_step(),
        "metrics": latest,
    }


def print_run(report: dict[str, Any]) -> None:
    saved = "no checkpoint yet" if report["checkpoint_step"] is None else f"saved at {report['checkpoint_step']:,}"
    stdout.print(
        f"{report['path']}: {report['job']} on {', '.join(report['data'])}; {report['state']}, "
        f"at step {report['step']:,} of {report['steps']:,}, {saved}",
        *(f"  {name}: {value:.4g}" for name, value in report["metrics"].items()),
        sep="\n",
        soft_wrap=True,
    )
