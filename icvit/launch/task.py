"""What each process of a launched job runs."""

import os
import signal
import socket
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import joblib
import submitit
import torch
from submitit.core.utils import UncompletedJobError

from icvit import __version__, hardware, slurm
from icvit.console import say, stderr
from icvit.data.staging import FOLDER_VARIABLE, SIZE_VARIABLE
from icvit.errors import UserError
from icvit.launch.executors import requeued
from icvit.launch.site import Site
from icvit.launch.sweep import Command
from icvit.runs.run import Run
from icvit.runs.status import Status
from icvit.training.signals import Stopped

PORTS = range(20000, 30000)  # below those that the system hands out
Runner = Callable[[str, dict[str, Any]], None]  # runs a command of this name with these arguments


@dataclass
class LaunchedJob:
    run: Runner
    command: Command
    site: Site
    folder: Path  # where it was launched, which relative paths start from
    is_training: bool
    version: str = __version__

    def __call__(self) -> None:
        """The first process returns only if the command has finished, so its result file means success."""
        job = submitit.JobEnvironment()
        os.chdir(self.folder)
        os.environ.update(self._environment(job))
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(hardware.cpu_count())
        self._handle_signals(job.global_rank)
        if self.version != __version__:
            say(f"Warning: this job was launched with icvit {self.version}, and now runs {__version__}.")
        try:
            self._require_gpus()
            self._run(job.global_rank)
        except UncompletedJobError as error:
            self._fail(UserError(f"{error} It was cancelled or has used up max_requeues. Launch it again to go on."))
        except Exception as error:
            self._fail(error)

    def _require_gpus(self) -> None:
        """Training on the CPU would use up the allocation."""
        site, host = self.site, socket.gethostname()
        if site.asks_for_gpus and (problem := hardware.cuda_problem()):
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "not set")
            raise UserError(
                f"The site file asks for GPUs, but on {host} {problem} CUDA_VISIBLE_DEVICES is {visible or 'empty'}. "
                "Check the site's partition and setup, or set gpus_per_node to 0."
            )
        if site.executor == "local" and site.gpus_per_node > (found := torch.cuda.device_count()):
            raise UserError(f"gpus_per_node is {site.gpus_per_node}, and {host} has {found}. Lower it.")

    def _run(self, rank: int) -> None:
        try:
            self.run(self.command.name, self.command.arguments)
        except Stopped as stop:
            if rank == 0:  # the others end quietly: their failure would get this one killed before it has requeued
                signal.raise_signal(stop.cause)  # training held it back until all was saved
                raise

    def _handle_signals(self, rank: int) -> None:
        """submitit's handler of SIGUSR2 requeues and exits on the first process, and does nothing on the others."""
        requeue = signal.getsignal(signal.SIGUSR2)

        def terminate(number: int, frame: FrameType | None) -> None:
            job = slurm.own_job()
            # Slurm requeues a preempted job that it has ended, but not one that exits within its grace time.
            if job and slurm.is_preempted(job) and slurm.state(job) == "RUNNING" and callable(requeue):
                requeue(number, frame)
            raise SystemExit(128 + number)

        if rank == 0:
            signal.signal(signal.SIGTERM, terminate)
        if self.command.name == "eval":  # only its features are kept, so a requeue might never get further
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)

    def checkpoint(self) -> submitit.helpers.DelayedSubmission | None:
        return requeued(self)

    def _environment(self, job: submitit.JobEnvironment) -> dict[str, str]:
        """The variables that torchrun would set, and the stage."""
        site = self.site
        variables = {
            "RANK": job.global_rank,
            "WORLD_SIZE": job.num_tasks,
            "LOCAL_RANK": job.local_rank,
            # Those that share the cores which this process may use: one, where Slurm binds each task to its own.
            "LOCAL_WORLD_SIZE": max(1, joblib.cpu_count() // site.cpus_per_task),
            # Node names need not resolve. The batch script runs on the first node, as rank 0 does.
            "MASTER_ADDR": os.environ["SLURM_LAUNCH_NODE_IPADDR"] if site.executor == "slurm" else "127.0.0.1",
            "MASTER_PORT": PORTS[int(job.raw_job_id) % len(PORTS)],
        }
        if not site.asks_for_gpus:  # the node's GPUs may be other jobs'
            variables["CUDA_VISIBLE_DEVICES"] = ""
        if site.stage.folder:
            folder = os.path.expandvars(site.stage.folder)
            if "$" in folder:
                say(f"Warning: not staging, as stage.folder={site.stage.folder} names a variable that is not set here.")
            else:
                variables |= {FOLDER_VARIABLE: folder, SIZE_VARIABLE: site.stage.gb}
        return {name: str(value) for name, value in variables.items()}

    def _fail(self, error: Exception) -> None:
        if self.is_training:  # also an error from before the first step should show in `icvit inspect`
            Status(Run(Path(self.command.arguments["out"]).expanduser())).record(error)
        expected = isinstance(error, UserError | OSError)
        stderr.print(f"Error: {error}" if expected else "".join(traceback.format_exception(error)))
        raise SystemExit(2 if expected else 1)
