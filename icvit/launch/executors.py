"""A site as submitit's executors take it."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from icvit import slurm
from icvit.errors import UserError, require
from icvit.launch import controller
from icvit.launch.site import Site

LOGS = "icvit-logs"  # for commands that write no run


class Slurm(submitit.SlurmExecutor):
    def __init__(self, site: Site, logs: Path, name: str) -> None:
        require("%" not in str(logs), f"Slurm reads the % in {logs} as a pattern. Choose a folder without one.")
        require(str(logs).isprintable(), f"Slurm cannot write to {str(logs)!r}. Choose a folder with a plain name.")
        super().__init__(logs, max_num_timeout=site.max_requeues)
        self.update_parameters(
            job_name=re.sub(r"[^\w.-]+", "-", name),
            nodes=site.nodes,
            ntasks_per_node=site.tasks,
            gpus_per_node=site.gpus_per_node or None,
            cpus_per_task=site.cpus_per_task,
            time=site.minutes,
            signal_delay_s=site.warning_seconds,
            array_parallelism=site.array_parallelism,
            wckey=None,  # submitit would send one, which some sites refuse
            setup=site.setup.splitlines() or None,
            additional_parameters={"requeue": True, **site.options()},
            # One process that fails ends the job. Some versions of srun do not inherit the count of cores.
            srun_args=["--kill-on-bad-exit=1", f"--cpus-per-task={site.cpus_per_task}"],
        )

    @classmethod
    def affinity(cls) -> int:
        return 1  # so that a script can be shown where there is no Slurm

    def queue(self, tasks: Sequence[Callable[[], None]]) -> list[str]:
        """As one array. Returns the ids of its jobs."""
        try:
            with outside_any_job():
                return [job.job_id for job in self.submit_array(tasks)]
        except FailedJobError as error:
            raise UserError(f"Slurm refused the job. Correct the site file, then launch again.\n{error}") from error

    def script(self, jobs: int) -> str:
        """The batch script, as it would be submitted."""
        self.parameters["map_count"] = jobs if jobs > 1 else None
        return self._make_submission_file_text(self._submitit_command_str, "")


def require_sbatch(site: Site) -> None:
    require(
        site.executor == "local" or shutil.which("sbatch"),
        "There is no sbatch here. Launch from a login node, or set `executor: local` in the site file.",
    )


def requeued(task: Callable[[], None]) -> submitit.helpers.DelayedSubmission | None:
    """submitit asks this on the time limit's warning: what to requeue, if anything."""
    job = slurm.own_job()
    cancelled = job is not None and slurm.state(job) not in (None, "RUNNING")  # a requeue would bring it back
    return None if cancelled else submitit.helpers.DelayedSubmission(task)


@contextmanager
def outside_any_job() -> Iterator[None]:
    """Launching from an interactive job must not hand that job's sizes on. Where the cluster is, must stay known."""
    kept = {name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SBATCH_"))}
    with submitit.helpers.clean_env():
        os.environ.update(kept)
        yield


def local_executor(site: Site, logs: Path) -> submitit.LocalExecutor:
    executor = submitit.LocalExecutor(logs, max_num_timeout=site.max_requeues)
    executor.update_parameters(
        tasks_per_node=site.tasks,
        gpus_per_node=site.gpus_per_node,
        timeout_min=site.minutes,
        signal_delay_s=site.warning_seconds,
        setup=_local_setup(site, logs),
    )
    return executor


def _local_setup(site: Site, logs: Path) -> list[str]:
    """submitit joins these with &&, and would then start its own controller."""
    lines = [f"{{ {site.setup}\n}}"] if site.setup.strip() else []
    if site.gpus_per_node and (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")):  # submitit shows the first GPUs
        lines.append(f"export CUDA_VISIBLE_DEVICES={shlex.quote(chosen)}")
    return [*lines, shlex.join(["exec", sys.executable, "-m", controller.__name__, str(logs)])]
