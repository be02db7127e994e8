"""From a command line to queued jobs: check, freeze, submit."""

import shlex
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import yaml

from icvit.console import say
from icvit.errors import UserError, require
from icvit.files import write_text
from icvit.launch.checks import TRAINING, Checked, check, require_writable
from icvit.launch.executors import LOGS, Slurm, local_executor, require_sbatch
from icvit.launch.site import Site
from icvit.launch.sweep import Command, expand
from icvit.launch.task import LaunchedJob, Runner
from icvit.runs.run import Run
from icvit.runs.status import Status


def launch(site: Site, command: Command, sweeps: Sequence[str], run: Runner, dry_run: bool) -> str:
    """Returns what goes to stdout: the batch script in a dry run, else the ids of the queued jobs."""
    if not dry_run:
        require_sbatch(site)
    logs = _log_folder(command)
    require_writable(logs)
    slurm = Slurm(site, logs, f"icvit-{command.name}") if site.executor == "slurm" else None
    checked = [check(each, site.nodes * site.tasks) for each in expand(command, sweeps)]
    jobs = [job for job in checked if not job.finished()]
    if not jobs:
        return ""
    if dry_run:
        listing = [f"# Job {number}: {_one_line(job.command)}\n" for number, job in enumerate(jobs)]
        return (slurm.script(len(jobs)) + "\n" if slurm else "") + "".join(listing)
    if slurm:
        return _queue(slurm, site, jobs, run, logs)
    for job in jobs:  # one after the other, as they share this machine's GPUs
        _run_locally(site, job, run, logs)
    return ""


def _log_folder(command: Command) -> Path:
    if command.name in TRAINING:
        return Run(Path(command.arguments["out"]).expanduser().absolute()).log_folder
    return Path(LOGS).absolute()


def _one_line(command: Command) -> str:
    arguments = command.arguments
    words = ["icvit", command.name, *command.values("protocol"), *arguments["settings"]]
    words += [
        word
        for name in ("weights", "features", "data", "out")
        for value in command.values(name)
        for word in (f"--{name}", value)
    ]
    return " ".join(shlex.join(words).splitlines())


def _queue(slurm: Slurm, site: Site, jobs: Sequence[Checked], run: Runner, logs: Path) -> str:
    with ExitStack() as locks:  # held until the runs are marked as queued, so that a quick start cannot come first
        tasks = [_freeze(job, site, run, logs, locks) for job in jobs]
        try:
            queued = slurm.queue(tasks)
        except UserError:
            for job in jobs:
                if job.training and not job.training.resumes:
                    job.training.run.record_file.unlink()  # so that the next launch may differ
            raise
        for job, id in zip(jobs, queued, strict=True):
            if job.training:
                Status(job.training.run).write("queued", job=id, host=None)
            say(f"Queued job {id}: {_one_line(job.command)}")
    say(f"Asked for {site}. Logs go to {logs}")
    return "".join(f"{id}\n" for id in queued)


def _run_locally(site: Site, job: Checked, run: Runner, logs: Path) -> None:
    with ExitStack() as locks:
        task = _freeze(job, site, run, logs, locks)
    started = local_executor(site, logs).submit(task)
    first = started.task(0).paths
    say(f"Running {_one_line(job.command)}\nIts log is {first.stderr}")
    started.wait()
    require(first.result_pickle.exists(), f"The job did not finish. Its logs are in {logs}")


def _freeze(job: Checked, site: Site, run: Runner, logs: Path, locks: ExitStack) -> LaunchedJob:
    """From here on, edits to the user's files do not reach the job, and a run refuses data that has changed."""
    if job.training:
        locks.enter_context(closing(Status(job.training.run))).acquire()
        job.training.create()
    settings = logs / f"settings-{uuid.uuid4().hex[:8]}.yaml"
    write_text(settings, yaml.safe_dump(job.settings, sort_keys=False))
    return LaunchedJob(run, job.command.changed(settings=(str(settings),)), site, Path.cwd(), job.training is not None)
