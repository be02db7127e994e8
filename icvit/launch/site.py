"""A site file: what to ask a cluster for."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from icvit import config as configs
from icvit.data.staging import DEFAULT_GB
from icvit.errors import UserError, require
from icvit.ranges import Count, Natural, Positive

# Slurm reads 12:00 as twelve minutes, and people mean twelve hours, so that form is left out.
TIME_FORMS = (
    r"(?P<minutes>\d+)",
    r"(?P<hours>\d+):(?P<minutes>\d\d):(?P<seconds>\d\d)",
    r"(?P<days>\d+)-(?P<hours>\d+)(:(?P<minutes>\d\d)(:(?P<seconds>\d\d))?)?",
)
MINUTES_IN = {"days": 1440, "hours": 60, "minutes": 1, "seconds": 1 / 60}
# Saving, requeueing and the count of processes depend on these.
OWN_OPTIONS = ("array", "error", "no-requeue", "nodes", "ntasks", "ntasks-per-node", "output", "signal", "time")


@dataclass
class StageConfig:
    folder: str | None = None  # on each node's own disk; $VARIABLES are those of the node
    gb: Positive = DEFAULT_GB  # the most that the copies may take


@dataclass
class Site:
    executor: Literal["slurm", "local"] = "slurm"  # local runs the processes on this machine
    partition: str | None = None  # as for sbatch
    account: str | None = None  # as for sbatch
    qos: str | None = None  # as for sbatch
    constraint: str | None = None  # as for sbatch
    nodes: Count = 1  # of one job
    gpus_per_node: Natural = 0  # 0 trains on the CPU
    tasks_per_node: Count | None = None  # null is one for each GPU, or one
    cpus_per_task: Count = 8  # for a process and its loader workers
    mem: str | None = None  # of a node, such as 256G
    time: str = "04:00:00"  # of each start
    warning_seconds: Count = 180  # before the time is up, a run is told to save and requeue
    max_requeues: Natural = 1000  # for running out of time; preemptions are not counted
    array_parallelism: Count = 16  # jobs of a sweep that run at a time
    setup: str = ""  # shell lines that run before the command
    sbatch: dict[str, str] = field(default_factory=dict)  # any other option; `true` for one without a value
    stage: StageConfig = field(default_factory=StageConfig)

    def __post_init__(self) -> None:
        require(self.executor == "slurm" or self.nodes == 1, "executor=local has one node. Set nodes to 1.")
        require(
            not self.gpus_per_node or self.tasks <= self.gpus_per_node,
            f"tasks_per_node={self.tasks} needs as many GPUs, and gpus_per_node is {self.gpus_per_node}.",
        )
        require(
            self.warning_seconds < 60 * self.minutes,
            f"time={self.time} leaves nothing after warning_seconds={self.warning_seconds}. Ask for more time.",
        )
        require(re.fullmatch(r"(\d+[KMGT]B?|0)?", self.mem or ""), f"mem={self.mem} needs a form such as 256G.")
        for name, value in self.options().items():
            require(re.fullmatch(r"[a-z][a-z-]*", name), f"sbatch.{name} is no option. Write it as in `mail-user`.")
            require(name not in OWN_OPTIONS, f"icvit sets --{name} itself. Remove sbatch.{name}.")
            require(not re.search(r"[\0-\x1f]", str(value)), f"{name} must be one line of text, got {value!r}.")

    @property
    def tasks(self) -> int:
        """On each node."""
        return self.tasks_per_node or self.gpus_per_node or 1

    @property
    def asks_for_gpus(self) -> bool:
        others = (f"{name}={value}" for name, value in self.options().items())
        return self.gpus_per_node > 0 or any(
            re.match(r"gpus[\w-]*=|(gres|tres-per-task)=.*gpu", each) for each in others
        )

    @property
    def minutes(self) -> int:
        for form in TIME_FORMS:
            if found := re.fullmatch(form, self.time):
                return math.ceil(sum(int(count or 0) * MINUTES_IN[unit] for unit, count in found.groupdict().items()))
        raise UserError(f"time={self.time} is not clear. Write minutes (90), 12:00:00, or days and hours (2-12).")

    def __str__(self) -> str:
        devices = f"{self.gpus_per_node} GPUs" if self.gpus_per_node else "no GPU"
        return f"{self.nodes} x {self.tasks} processes with {devices} a node, for {self.minutes} minutes at a time"

    def options(self) -> dict[str, str | bool]:
        """The sbatch options that only Slurm reads."""
        named = {name: getattr(self, name) for name in ("partition", "account", "qos", "constraint", "mem")}
        others = {name.lstrip("-").replace("_", "-"): value for name, value in self.sbatch.items()}
        chosen = {name: value for name, value in (named | others).items() if value and value.lower() != "false"}
        return {name: value.lower() == "true" or value for name, value in chosen.items()}


def load_site(path: Path, changes: tuple[str, ...] = ()) -> Site:
    require(path.is_file(), f"The site file {path} does not exist. Copy one from launch/ in icvit's repository.")
    settings = configs.gather(Site, [str(path.absolute()), *changes])
    require(settings, f"{path} is empty. Give at least gpus_per_node and time.")
    try:
        return configs.build(Site, settings)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
