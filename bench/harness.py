"""Times contenders side by side. Each is a process of its own, so that its peak memory is its own, and they take
turns, so that a slow minute on the machine slows all of them."""

import importlib.util
import json
import platform
import resource
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

WARMUP_TURNS = 2


def serve(step: Callable[[], object], device: torch.device) -> None:
    """In a contender: take a turn for each line on stdin, and answer with its times and the peak memory."""
    steps = 10 if device.type == "cuda" else 1  # on a GPU the host runs ahead, as it does in training
    for _ in sys.stdin:
        started = time.perf_counter()
        for _ in range(steps):
            step()
        if device.type == "cuda":
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        turn = time.perf_counter() - started
        print(json.dumps({"seconds": turn / steps, "turn": turn, "peak_gb": peak / 1e9}), flush=True)


def race(commands: dict[str, list[str]], rounds: int) -> dict[str, dict[str, float]]:
    """Each contender's median seconds a step, its warm-up (with any compiling) and its peak memory."""
    pipe = subprocess.PIPE
    running = {name: subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True) for name, words in commands.items()}
    answers: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    for _ in range(WARMUP_TURNS + rounds):
        for name, process in running.items():
            print(file=process.stdin, flush=True)
            answers[name].append(json.loads(process.stdout.readline() or sys.exit(f"{name} failed.")))
    for process in running.values():
        process.communicate()
    return {
        name: {
            "seconds": statistics.median(row["seconds"] for row in rows[WARMUP_TURNS:]),
            "warmup_seconds": sum(row["turn"] for row in rows[:WARMUP_TURNS]),
            "peak_gb": rows[-1]["peak_gb"],
        }
        for name, rows in answers.items()
    }


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The best FLOP/s that large matrix products reach here."""
    side = 8192 if device.type == "cuda" else 2048
    matrix, times = torch.randn(side, side, device=device).to(dtype), []
    for _ in range(12):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)


def describe(device: torch.device) -> str:
    name = (
        torch.cuda.get_device_name()
        if device.type == "cuda"
        else f"{torch.get_num_threads()} {platform.machine()} cores"
    )
    return f"{name}, torch {torch.__version__}"


def peer_python(*packages: str) -> str:
    """A Python with `packages` on top of this one's, so with the same torch. lightly pins an older omegaconf."""
    if all(importlib.util.find_spec(package) for package in packages):
        return sys.executable
    folder = Path(__file__).parent / ".venv-peer"
    python, ready = folder / "bin" / "python", folder / "+".join(packages)
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        (site_packages,) = folder.glob("lib/python*/site-packages")
        (site_packages / "parent.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-warn-conflicts", *packages], check=True)
        ready.touch()
    return str(python)


def report(title: str, results: dict[str, dict[str, float]], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"setup": title, "results": results}))
        return
    columns = list(next(iter(results.values())))
    table = Table("", *(column.replace("_", " ") for column in columns), title=title)
    for name, row in results.items():
        table.add_row(name, *(f"{row[column]:.3g}" for column in columns))
    Console(width=130).print(table)
