"""Validation score against training seconds, for icvit and for lightly. Each point is a whole schedule of its own.

    python -m bench.time_to_score SHARDS --out DIR [--seeds 3] [--release CHECKOUT] [--only NAME ...] [--test]

SHARDS is a folder of labelled sets, which are pooled. A score is the mean of k-NN and linear probe over the sets. The
same command goes on where it stopped, so other code or data need another DIR. On a CPU each run has one thread and its
CPU seconds count, so several may share a machine. --test also scores the runs of over 1,000 steps on the test splits:
give it once, when nothing is left to choose.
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
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

import icvit
from bench.harness import ICVIT, ON_GPU, peer_python, script
from icvit.console import hushed
from icvit.files import write_text


class Curve(NamedTuple):
    program: str
    settings: list[str]
    steps: tuple[int, ...]
    repeated: bool = False  # with every seed
    trials: tuple[str, ...] = ()  # each changes the best recipe so far, and stays if it does better


DEFAULT, DISTILLED = "icvit", ["method=distill", "teacher=hf:facebook/dinov2-small"]
PEER_TRIALS = ("objective=dinov2", "lr=3e-3", "lr=4e-4", "lr=1.5e-4", "local_count=4 least_area=0.6")
SMALL_VIEWS = ["lr=4e-4", "size=32", "least_area=0.2", "most_area=0.3"]  # as the coding rate has them
SMALL_VIEW_TRIALS = ("lr=1e-3", "lr=2e-4", "aspect=1.15 jitter=0.2")
CURVES = {
    DEFAULT: Curve("icvit", [], (150, 600, 2400, 5200), repeated=True),
    "icvit, LeJEPA": Curve("icvit", ["method=lejepa"], (600,)),
    "icvit, SimDINOv2": Curve("icvit", ["method=simdino"], (600,)),
    "icvit, DINOv2": Curve("icvit", ["dinov2"], (600, 2400)),
    "icvit 0.1.0": Curve("release", [], (2400,), repeated=True),
    "lightly": Curve("lightly", [], (600, 2400), trials=PEER_TRIALS),
    "lightly, small views": Curve("lightly", SMALL_VIEWS, (600, 4800), repeated=True, trials=SMALL_VIEW_TRIALS),
    "distilled": Curve("icvit", DISTILLED, (1200,)),
    "distilled, 2 blocks": Curve("icvit", [*DISTILLED, "model.depth=2"], (1200,)),
    "untrained": Curve("icvit", [], (0,)),
}
APART = ("distilled", "distilled, 2 blocks", "untrained")  # from the plot
TRIAL_STEPS = 600
PROTOCOLS = ("knn", "linear")


class Runs(NamedTuple):
    shards: Path
    out: Path
    release: Path | None = None

    def point(self, program, settings, test=False):
        """Seconds, and the scores on val. It trains and scores unless that is done."""
        run = self.out / re.sub(r"[^\w.=-]+", "_", " ".join([program, *settings]))
        record = run.with_name(f"{run.name}.json")
        if not record.exists():
            found = {"settings": settings, "seconds": self.train(program, settings, run), **self.score(run, "val")}
            write_text(record, json.dumps(found, indent=1))
        found = json.loads(record.read_text())
        if test and "test" not in found:
            found["test"] = self.score(run, "test")
            write_text(record, json.dumps(found, indent=1))
        shown = "k-NN {:.1f}  linear {:.1f}"
        on_test = f"  on test {shown.format(*means(found['test']))}" if test else ""
        print(f"{found['seconds']:6.0f} s  {shown.format(*means(found))}{on_test}  {run.name}", flush=True)
        return found["seconds"], np.mean(means(found))

    def train(self, program, settings, run):
        shutil.rmtree(run, ignore_errors=True)  # a resumed run would not show all its time
        words = [*ICVIT, "pretrain", "tiny", "eval_every=0", "--data", self.shards, "--out", run]
        if program == "lightly":
            words = script("lightly_small", self.shards, run, python=peer_python("lightly"))
        return timed([*map(str, words), *settings], self.release if program == "release" else None)

    def score(self, run, split):
        def accuracies(protocol):
            results = icvit.evaluate(protocol, weights=run, data=self.shards, split=split)
            return {result["source"]: result["accuracy"] for result in results}

        with hushed():
            return {protocol: accuracies(protocol) for protocol in PROTOCOLS}

    def tuned(self, curve):
        best, score = curve.settings, 0
        for change in ("", *curve.trials) if curve.trials else ():
            tried = list({pair.split("=")[0]: pair for pair in [*best, *change.split()]}.values())
            _, found = self.point(curve.program, [*tried, f"steps={TRIAL_STEPS}", "seed=0"])
            best, score = (tried, found) if found > score else (best, score)
        return best

    def curve(self, curve, seeds, test):
        """(budgets, seeds, 2)."""

        def point(steps, seed):
            return self.point(curve.program, [*settings, f"steps={steps}", f"seed={seed}"], test and steps > 1000)

        settings, seeds = self.tuned(curve), range(seeds if curve.repeated else 1)
        return np.array([[point(steps, seed) for seed in seeds] for steps in curve.steps])


def means(scores):
    return [100 * np.mean(list(scores[protocol].values())) for protocol in PROTOCOLS]


def timed(words, folder):
    """`python -m icvit` runs the package that is in the `folder`."""

    def cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    clock, threads = (time.perf_counter, {}) if ON_GPU else (cpu_seconds, {"OMP_NUM_THREADS": "1"})
    started = clock()
    done = subprocess.run(words, cwd=folder, env=os.environ | threads, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stderr[-3000:]}\nThis failed: {' '.join(words)}")
    return clock() - started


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
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.grid(which="both", color="#e6e8ec")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--release", type=Path, metavar="CHECKOUT", help="of version 0.1.0, which must read SHARDS")
    parser.add_argument("--only", nargs="+", choices=CURVES, default=list(CURVES), metavar="NAME")
    parser.add_argument("--test", action="store_true")
    given = parser.parse_args()
    if given.release and not (given.release / "icvit" / "__init__.py").is_file():
        parser.error(f"{given.release} is not a checkout of icvit.")
    runs = Runs(given.shards.resolve(), given.out.resolve(), given.release)
    names = [name for name in given.only if given.release or CURVES[name].program != "release"]
    curves = {name: runs.curve(CURVES[name], given.seeds, given.test) for name in names}
    plot({name: points for name, points in curves.items() if name not in APART}, given.out / "time-to-score.png")
    for program in ("lightly", "release"):
        points = [point for name in names if CURVES[name].program == program for point in curves[name].mean(axis=1)]
        if points and DEFAULT in curves:
            seconds, best = max(points, key=lambda point: point[1])
            ours = seconds_to(best, curves[DEFAULT].mean(axis=1))
            print(
                f"{program}: {best:.1f}% in {seconds:.0f} s. icvit takes {ours:.0f} s, {seconds / ours:.1f} times less."
            )


if __name__ == "__main__":
    main()
