"""`icvit bench`, and the harness of bench/. Nothing here asserts a speed."""

import json
import sys

import pytest
from support import BASICS, MICRO, MODEL, icvit

from bench import harness
from icvit import memory
from icvit.commands import bench as job
from icvit.errors import UserError
from icvit.training.trainer import Trainer


@pytest.mark.slow
def test_the_command_forecasts_the_whole_run_and_writes_nothing(data, tmp_path):
    words = ["bench", "pretrain", *MICRO, "epochs=10", "--data", data[0], "--seconds", "0"]
    result = json.loads(icvit(*words, "--json", cwd=tmp_path).stdout)
    assert result["steps"] == 10 * 24 / 8 and result["accumulate"] == 1 and result["largest_batch"] >= 16
    assert not list(tmp_path.iterdir())


def test_the_forecast_counts_the_slow_first_step_once(data, monkeypatch):
    """By a clock on which a trainer's first step takes 3 s, and each later one 0.5 s."""
    spent, take_step = [0.0], Trainer.__call__

    def timed(trainer, *arguments):
        spent.append(0.5 if trainer.optimizer.state() else 3)
        return take_step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "__call__", timed)
    monkeypatch.setattr("time.perf_counter", lambda: sum(spent))
    monkeypatch.setattr("icvit.hardware.matrix_rate", lambda *_: 1e12)
    result = job.bench("pretrain", *MICRO, "steps=100", data=data[0], seconds=2)
    assert (result["images_per_s"], result["run_seconds"]) == (16, 53)


@pytest.mark.slow
def test_a_batch_that_does_not_fit_is_split_and_never_tried(data, monkeypatch):
    """On a machine where a step takes 1 GB, and 0.1 GB more for each image."""
    sizes, make_trainer = [], job.make_trainer

    def noting(built, device):
        sizes.append(built.config.batch_size // built.config.accumulate)
        return make_trainer(built, device)

    monkeypatch.setattr(job, "make_trainer", noting)
    monkeypatch.setattr(memory, "peak", lambda device: 1e9 + 1e8 * sizes[-1])
    monkeypatch.setattr(memory, "held", lambda device: 0)
    monkeypatch.setattr(memory, "free", lambda device: 3.05e9 / job.MEMORY_MARGIN)
    result = job.bench("finetune", *MODEL, *BASICS, "batch_size=64", "group_size=4", data=data, seconds=0)
    assert (result["largest_batch"], result["accumulate"], max(sizes)) == (20, 4, 16)
    with pytest.raises(UserError, match="About 20 images fit"):
        job.bench("pretrain", *MICRO, "batch_size=64", "group_size=32", data=data, seconds=0)


@pytest.mark.skipif(sys.platform != "linux" or harness.ON_GPU, reason="contenders take turns on a Linux CPU")
def test_contenders_take_turns_and_have_their_own_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "TURN_SECONDS", 0.1)
    code = (
        "import sys, time; held = b'x' * int(sys.argv[1])\n"
        "for _ in range(60): time.sleep(0.01); print(sys.argv[1], file=open(sys.argv[2], 'a'))"
    )
    small, large = (harness.Contender([sys.executable, "-c", code, size, tmp_path / "log"]) for size in (1, 10**8))
    harness.race([small, large])
    assert "100000000\n1\n" in (tmp_path / "log").read_text()
    assert large.peak_gb - small.peak_gb == pytest.approx(0.1, abs=0.01) and small.peak_gb < 0.05
    with pytest.raises(SystemExit, match="ZeroDivisionError"):
        harness.race([harness.Contender([sys.executable, "-c", "1 / 0"])])
