"""`icvit launch SITE.yaml shards ...`: an array of equal jobs, whose processes pack one set together.

The first process to start runs the command as it would alone, so the images are listed and dealt once. It hands its
headers and shards to a queue in the place of its own workers. If it dies, another takes its place and resumes.
"""

import math
import os
import signal
import sys
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any

import submitit
from filelock import FileLock, Timeout
from threadpoolctl import threadpool_limits

from icvit.commands.preview_shards import print_preview
from icvit.commands.shards import shards
from icvit.console import say, stderr
from icvit.errors import UserError, require
from icvit.files import require_writable, write_text
from icvit.launch.executors import LOGS, Slurm, local_executor, requeued, require_sbatch
from icvit.launch.queue import Queue
from icvit.launch.site import Site
from icvit.packing.parallel import spread_by


@dataclass
class PackingJob:
    arguments: dict[str, Any]
    folder: Path  # where it was launched, which relative paths start from
    shared: Path  # this launch's queue
    processes: int  # of all jobs

    @property
    def ending(self) -> Path:
        """There once the command has ended, and holds its error."""
        return self.shared / "ending.txt"

    def __call__(self) -> None:
        os.chdir(self.folder)
        _handle_signals()
        self.take_part()
        if error := self.ending.read_text(encoding="utf-8"):
            stderr.print(f"Error: {error}")
            sys.exit(2)

    def checkpoint(self) -> submitit.helpers.DelayedSubmission | None:
        return requeued(self)

    def take_part(self) -> None:
        queue, lead = Queue(self.shared, self.processes), FileLock(self.shared / "lead.lock", timeout=0)
        with threadpool_limits(1):
            while not self.ending.exists():
                try:
                    lead.acquire()
                except Timeout:
                    queue.help()
                    continue
                try:
                    if not self.ending.exists():
                        write_text(self.ending, self._lead(queue))
                finally:
                    lead.release()

    def _lead(self, queue: Queue) -> str:
        """Return the error, if there is one."""
        queue.clear()
        try:
            with spread_by(queue.map):
                shards(**self.arguments)
        except (UserError, OSError) as error:
            queue.clear()
            return str(error)
        return ""


def _handle_signals() -> None:
    """submitit raises an error where it cannot requeue. Amid a read, that would pass for a fault of the image."""
    requeue = signal.getsignal(signal.SIGUSR2)

    def requeue_or_exit(number: int, frame: FrameType | None) -> None:
        try:
            if callable(requeue):
                requeue(number, frame)
        except Exception as error:
            stderr.print(f"Error: the job was told to stop and could not requeue. Launch it again to go on.\n{error}")
            sys.exit(2)

    signal.signal(signal.SIGUSR2, requeue_or_exit)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit would ignore it, and nothing here needs saving


def launch_packing(site: Site, arguments: dict[str, Any], dry_run: bool) -> str:
    """Returns what goes to stdout: the batch script in a dry run, else the ids of the queued jobs."""
    require(arguments["out"], "Name the shard folder to write, with --out.")
    if not dry_run:
        require_sbatch(site)
    logs = Path(LOGS).absolute()
    require_writable(logs)
    if not (count := _shards_to_write(arguments)):
        if not dry_run:
            shards(**arguments)  # it may yet have another --name to store, or a lost leader's last step to take
        return ""
    cores = arguments["workers"] or site.tasks * site.cpus_per_task
    site = replace(site, nodes=1, gpus_per_node=0, tasks_per_node=cores, cpus_per_task=1)
    jobs = min(max(math.ceil(count / cores), 2), site.array_parallelism) if site.executor == "slurm" else 1
    slurm = Slurm(site, logs, "icvit-shards") if site.executor == "slurm" else None
    if dry_run:
        return slurm.script(jobs) + "\n" if slurm else ""
    shared = logs / f"shards-{uuid.uuid4().hex[:8]}"
    shared.mkdir(parents=True, mode=0o700)  # its tasks are run, so no one else may add any
    job = PackingJob(arguments | {"workers": None}, Path.cwd(), shared, jobs * cores)
    if slurm is None:
        _run_locally(site, job, logs)
        return ""
    queued = slurm.queue([job] * jobs)
    say(f"Queued {jobs} jobs of {site}. Logs go to {logs}")
    return "".join(f"{id}\n" for id in queued)


def _shards_to_write(arguments: dict[str, Any]) -> int:
    """About how many. It finds the mistakes that need not wait in a queue."""
    arguments = {**arguments, "dry_run": True}
    report = shards(**arguments)
    assert isinstance(report, dict)
    print_preview(report, stderr)
    problems = [problem for source in report["sources"] for problem in source.get("problems", ())]
    require(arguments["skip_bad"] or not problems, "Nothing was queued. Correct those images, or pass --skip-bad.")
    return sum(source["shards"] for source in report["sources"] if source["images"])


def _run_locally(site: Site, job: PackingJob, logs: Path) -> None:
    say(f"Packing with {site.tasks} processes. Logs go to {logs}")
    local_executor(site, logs).submit(job).wait()
    require(job.ending.exists(), f"The job did not finish. Its logs are in {logs}. Launch it again to go on.")
    error = job.ending.read_text(encoding="utf-8")
    require(not error, error)
    say(f"Packed {job.arguments['out']}. The leader's log counts what was left out or skipped.")
