"""`icvit inspect` for a run: its progress, metrics and errors."""

from pathlib import Path
from typing import Any

import yaml

from icvit.console import stdout
from icvit.errors import UserError
from icvit.runs.run import Run
from icvit.runs.status import Status

SHOWN_ERRORS = 3


def inspect_run(folder: Path) -> dict[str, Any]:
    run = Run(folder)
    record, steps, status = run.record(), _steps(run), Status(run)
    latest, written = {name: value for row in run.metrics() for name, value in row.items()}, status.read()
    return {
        "path": str(folder),
        "job": record["job"],
        "data": [name for name, _ in record["data"]],
        "state": "finished" if run.last_step() == steps else status.state(),
        "step": latest.pop("step", 0),
        "steps": steps,
        "checkpoint_step": run.last_step(),
        "restarts": max(0, written["starts"] - 1),
        "slurm_job": written["job"],
        "host": written["host"],
        "damaged_samples": len(run.damaged_samples()),
        "errors": status.errors(),
        "metrics": latest,
    }


def _steps(run: Run) -> int:
    try:
        return int(yaml.safe_load(run.config_file.read_bytes())["steps"])
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{run.config_file} does not give the run's steps. Undo any edits to it.") from error


def print_run(report: dict[str, Any]) -> None:
    saved = "no checkpoint yet" if report["checkpoint_step"] is None else f"saved at {report['checkpoint_step']:,}"
    facts = {"Slurm job": "slurm_job", "restarts": "restarts", "damaged samples": "damaged_samples"}
    stdout.print(
        f"{report['path']}: {report['job']} on {', '.join(report['data'])}; {report['state']}, "
        f"at step {report['step']:,} of {report['steps']:,}, {saved}",
        *(f"  {title}: {report[key]}" for title, key in facts.items() if report[key]),
        *(f"  {name}: {value:.4g}" for name, value in report["metrics"].items()),
        *(
            f"Last error of rank {error['rank']}, on {error['host']} at {error['time'][:19]} UTC: {error['message']}"
            for error in report["errors"][:SHOWN_ERRORS]
        ),
        sep="\n",
        soft_wrap=True,
    )
