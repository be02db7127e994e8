"""Times whole commands side by side. Each is a process group of its own, so its peak memory is its own.

On a CPU they take turns of a second, stopped in between, so that a slow minute on the machine slows all of them. On a
GPU each runs to its end, as a stopped one would keep its memory.
"""

import importlib.util
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from icvit import hardware

DEVICE = hardware.pick_device()
ON_GPU = DEVICE.type == "cuda"
REHEARSING = bool(os.environ.get("ICVIT_PRETEND_GPU"))  # its times mean nothing, so its sizes are small
PRECISION = hardware.pick_precision("auto", DEVICE)
ICVIT = [sys.executable, "-m", "icvit"]
TURN_SECONDS, POLL_SECONDS = 1.0, 0.01

_matrix_rates = []


@dataclass
class Result:
    title: str
    rows: dict[str, dict[str, float]]
    target: str = ""


@dataclass
class Contender:
    words: list
    metrics: Path | None = None  # JSON lines that it writes as it goes, each with its `step`
    peer: bool = False
    seconds: float = 0.0  # of its own turns
    peak_gb: float = 0.0  # on a CPU, of its largest process: loader workers are not added
    marks: list[float] = field(default_factory=list)  # `seconds` when each line of metrics appeared
    process: subprocess.Popen | None = None

    def turn(self):
        """Returns whether it has more to do."""
        started, before = time.perf_counter(), self.seconds
        free = torch.cuda.mem_get_info()[0] if ON_GPU else 0
        self._go()
        while ON_GPU or self.seconds - before < TURN_SECONDS:
            time.sleep(POLL_SECONDS)
            used = free - torch.cuda.mem_get_info()[0] if ON_GPU and not REHEARSING else resident_peak(self.process.pid)
            ended = self.process.poll() is not None
            self.seconds = before + time.perf_counter() - started
            if self.metrics and self.metrics.exists():
                self.marks += [self.seconds] * (self.metrics.read_bytes().count(b"\n") - len(self.marks))
            self.peak_gb = max(self.peak_gb, used / 1e9)
            if ended:
                self._report()
                return False
        os.killpg(self.process.pid, signal.SIGSTOP)
        return True

    def _report(self):
        """At once, so that a benchmark which is cut short leaves the figures that it has."""
        self.output.seek(0)
        output, command = self.output.read(), " ".join(map(str, self.words))
        if self.process.returncode or "Going on without it" in output:
            sys.exit(f"{output[-3000:]}\nThis failed: {command}")
        if ON_GPU:
            figures = f"{self.seconds:.1f} s, {self.peak_gb:.1f} GB, rows of metrics at {np.round(self.marks, 2)} s"
            print(f"{command}\n  {figures}", file=sys.stderr)

    def _go(self):
        if self.process:
            os.killpg(self.process.pid, signal.SIGCONT)
            return
        self.output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        words = list(map(str, self.words))
        self.process = subprocess.Popen(words, stdout=self.output, stderr=self.output, process_group=0)

    def training(self, batch_size):
        """Its figures after the first two lines of metrics. What those took beyond that pace is start-up."""
        rows = [json.loads(line) for line in self.metrics.read_text().splitlines()]
        step_seconds = (self.marks[-1] - self.marks[1]) / (rows[-1]["step"] - rows[1]["step"])
        waits = [row["data_wait"] for row in rows[2:] if "data_wait" in row]
        return {
            "images_per_s": batch_size / step_seconds,
            "start_seconds": self.marks[1] - rows[1]["step"] * step_seconds,
            "peak_gb": self.peak_gb,
        } | ({"data_wait": statistics.mean(waits)} if waits else {})


def resident_peak(pid):
    """In bytes; 0 once it has ended. `getrusage` would count the parent's memory too."""
    return 1024 * sum(map(int, re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())))


def best_matrix_rate():
    """Measures it again, as a stall of the machine may have spoiled any one measurement."""
    _matrix_rates.append(hardware.matrix_rate(torch.device("cpu") if REHEARSING else DEVICE, PRECISION))
    return max(_matrix_rates)


def race(contenders):
    running = list(contenders)
    try:
        while running:
            running = [contender for contender in running if contender.turn()]
    finally:
        for contender in running:
            if contender.process and contender.process.returncode is None:
                os.killpg(contender.process.pid, signal.SIGKILL)


def compare(rows, peers, flop_per_image):
    """Adds each row's ratios to the fastest of the `peers`, and its share of the matrix rate."""
    best = max((rows[name] for name in peers), key=lambda row: row["images_per_s"])
    rate = best_matrix_rate()
    for name, row in rows.items():
        flop = flop_per_image[name] if isinstance(flop_per_image, dict) else flop_per_image
        row["speed_ratio"] = row["images_per_s"] / best["images_per_s"]
        row["memory_ratio"] = row["peak_gb"] / best["peak_gb"]
        row["matrix_share"] = row["images_per_s"] * flop / rate
    return rows


def race_training(contenders, batch_size, flop_per_image):
    best_matrix_rate()
    race(contenders.values())
    rows = {name: contender.training(batch_size) for name, contender in contenders.items()}
    return compare(rows, [name for name, contender in contenders.items() if contender.peer], flop_per_image)


def script(name, *arguments, python=sys.executable):
    """The command of one of the contenders/."""
    return [python, "-m", f"bench.contenders.{name}", *arguments]


def through_api(function, *arguments, **keywords):
    return [sys.executable, "-c", f"import icvit; icvit.{function}(*{arguments!r}, **{keywords!r})"]


def peer_python(package):
    """A Python with `package` on top of this one's, so with the same torch. lightly pins an older omegaconf."""
    if importlib.util.find_spec(package):
        return sys.executable
    folder = Path(__file__).parent / ".venv-peer"
    python, ready = folder / "bin" / "python", folder / package
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        (site_packages,) = folder.glob("lib/python*/site-packages")
        (site_packages / "parent.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-warn-conflicts", package], check=True)
        ready.touch()
    return python
