"""What Slurm says about a job. `squeue` answers on every site, while `sacct` needs accounting."""

import os
import subprocess

LIVE_STATES = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "REQUEUED", "REQUEUE_HOLD")


def own_job() -> str | None:
    """The job that `icvit launch` started this process in. A user's interactive allocation outlives a run."""
    if os.environ.get("SUBMITIT_EXECUTOR") != "slurm":
        return None
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ["SLURM_JOB_ID"]


def state(job: str) -> str | None:
    return _ask(job, "State")


def is_preempted(job: str) -> bool:
    """Whether Slurm has chosen it to make room, and may be granting it a grace time."""
    return _ask(job, "PreemptTime") not in (None, "N/A")


def _ask(job: str, field: str) -> str | None:
    """None where Slurm is absent, does not answer or has forgotten the job."""
    words = ["squeue", "--noheader", "--states=all", f"--Format={field}", f"--jobs={job}"]
    try:
        return subprocess.run(words, capture_output=True, text=True, timeout=20, check=True).stdout.strip() or None
    except (OSError, subprocess.SubprocessError):
        return None
