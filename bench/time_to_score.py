"""Validation score against training seconds, for icvit and for lightly. Each point is a whole schedule of its own.

    python -m bench.time_to_score SHARDS --out DIR [--seeds 3] [--only NAME ...]

SHARDS is a folder of labelled sets, which are pooled. A score is the mean of k-NN and linear probe over the sets. The
same command goes on where it stopped. On a CPU each run has one thread and its CPU seconds count, so
several may share a machine.
"""

import argparse
import json
import os
import re
import resource
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import icvit
from bench.harness import ICVIT, ON_GPU, peer_python, script
from icvit.console import hushed
from icvit.files import write_text

PEER, TRIALS = "lightly", "lightly, trials"
# Each curve's settings, and the steps of its points.
CURVES = {
    "icvit, coding rate": (["method=coding-rate"], (150, 600, 2400)),
    "icvit, LeJEPA": (["method=lejepa"], (600,)),
    "icvit, DINOv2": ([], (600, 2400)),
    PEER: ([], (600, 2400)),
    "untrained": ([], (0,)),
}
# Each changes the peer's best recipe so far, and stays if it does better.
PEER_TRIALS = ([], ["objective=dinov2"], ["lr=3e-3"], ["lr=4e-4"], ["local_count=4", "least_area=0.6"])
TRIAL_STEPS = 600


def point(curve, settings, shards, out):
    """Train and score, unless that is done."""
    peer = curve in (PEER, TRIALS)
    run = out / re.sub(r"[^\w.=-]+", "_", " ".join([PEER if peer else "icvit", *settings]))
    if not (record := run.with_name(f"{run.name}.json")).exists():
        shutil.rmtree(run, ignore_errors=True)  # a resumed run would not show all its time
        ours = [*ICVIT, "pretrain", "tiny", "eval_every=0", "--data", shards, "--out", run]
        words = script("lightly_small", shards, run, python=peer_python("lightly")) if peer else ours
        seconds = timed([*map(str, words), *settings])
        with hushed():
            scores = {
                protocol: {
                    r["source"]: r["accuracy"] for r in icvit.evaluate(protocol, weights=run, data=shards, split="val")
                }
                for protocol in ("knn", "linear")
            }
        write_text(record, json.dumps({"settings": settings, "seconds": seconds, **scores}, indent=1))
    found = json.loads(record.read_text())
    knn, linear = (100 * np.mean(list(found[protocol].values())) for protocol in ("knn", "linear"))
    print(
        f"{curve:20} {found['seconds']:6.0f} s  k-NN {knn:.1f}  linear {linear:.1f}  {' '.join(settings)}", flush=True
    )
    return found["seconds"], (knn + linear) / 2


def timed(words):
    def cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    clock, threads = (time.perf_counter, {}) if ON_GPU else (cpu_seconds, {"OMP_NUM_THREADS": "1"})
    started = clock()
    done = subprocess.run(words, env=os.environ | threads, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stderr[-3000:]}\nThis failed: {' '.join(words)}")
    return clock() - started


def tuned_peer(shards, out):
    best, score = [], 0
    for change in PEER_TRIALS:
        _, found = point(TRIALS, [*best, *change, f"steps={TRIAL_STEPS}", "seed=0"], shards, out)
        best, score = ([*best, *change], found) if found > score else (best, score)
    return best


def seconds_to(score, curve):
    """On a logarithmic scale between its points. If the first has the score already, that is an upper bound."""
    seconds, scores = curve[:, 0], np.maximum.accumulate(curve[:, 1])
    return np.exp(np.interp(score, scores, np.log(seconds))) if score <= scores[-1] else np.inf


def plot(curves, path):
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="Training seconds", ylabel="Validation accuracy, %")
    for name, points in curves.items():
        (line,) = axes.plot(*points.mean(axis=1).T, marker="o", label=name)
        axes.plot(*points.reshape(-1, 2).T, ".", color=line.get_color(), alpha=0.5)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(which="both", color="#e6e8ec")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CURVES, default=list(CURVES), metavar="NAME")
    given, curves = parser.parse_args(), {}
    for name in given.only:
        settings, budgets = CURVES[name]
        settings = tuned_peer(given.shards, given.out) if name == PEER else settings
        runs = [[[*settings, f"steps={steps}", f"seed={seed}"] for seed in range(given.seeds)] for steps in budgets]
        curves[name] = np.array([[point(name, run, given.shards, given.out) for run in seeds] for seeds in runs])
    plot(curves, given.out / "time-to-score.png")
    if PEER in curves:
        seconds, best = max(curves[PEER].mean(axis=1), key=lambda found: found[1])
        for name in (name for name in curves if name.startswith("icvit")):
            ours = seconds_to(best, curves[name].mean(axis=1))
            print(
                f"{name} reaches the peer's best, {best:.1f}%, within {ours:.0f} s: {seconds / ours:.1f} times sooner"
            )


if __name__ == "__main__":
    main()
