"""`minutes=N`. The clock is made up, so that nothing here depends on the machine's speed."""

import itertools
import time

import pytest
import yaml
from support import BASICS, MICRO, MODEL, assert_same_tensors, final_tensors

import icvit
from icvit.commands.train import open_run
from icvit.methods.monitor import KnnMonitor
from icvit.training.trainer import Trainer


@pytest.fixture
def clock(monkeypatch):
    """A step takes `clock.step` seconds, and nothing else takes any."""

    class Clock:
        now, step, ticks = 0.0, 2.0, itertools.count()

    take = Trainer.__call__

    def timed(self, *arguments):
        Clock.now += Clock.step
        return take(self, *arguments)

    monkeypatch.setattr(Trainer, "__call__", timed)
    monkeypatch.setattr(time, "perf_counter", lambda: Clock.now + 1e-9 * next(Clock.ticks))
    return Clock


def saved(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.mark.parametrize(("command", "settings"), [(icvit.pretrain, MICRO), (icvit.finetune, [*MODEL, *BASICS])])
@pytest.mark.slow
def test_a_run_fills_its_minutes_and_is_the_run_of_its_steps(command, settings, clock, data, tmp_path):
    run = command(*settings, "minutes=1", data=data[0], out=tmp_path / "timed")
    assert 54 <= clock.now <= 60
    counted = command(*settings, f"steps={saved(run)['steps']}", data=data[0], out=tmp_path / "counted")
    assert saved(run) == saved(counted)
    assert_same_tensors(final_tensors(run), final_tensors(counted))


@pytest.mark.slow
def test_it_resumes_with_its_steps_on_a_machine_of_another_speed(clock, data, tmp_path):
    def train():
        return icvit.pretrain(*MICRO, "minutes=1", "checkpoint_every=10", data=data[0], out=tmp_path / "run")

    open_run(
        "pretrain", *MICRO, "minutes=1", "checkpoint_every=10", data=data[0], out=tmp_path / "run"
    ).create()  # as a launch
    whole = final_tensors(run := train())
    max(run.glob("checkpoints/*")).unlink()
    clock.step = 0.5
    assert_same_tensors(final_tensors(train()), whole)
    with pytest.raises(icvit.UserError, match="started differently"):
        icvit.pretrain(*MICRO, "minutes=2", "checkpoint_every=10", data=data[0], out=run)


def test_too_few_minutes_are_refused_and_the_last_budget_wins(clock, data, tmp_path):
    with pytest.raises(icvit.UserError, match="no time for a step"):
        icvit.pretrain(*MICRO, "minutes=0.1", data=data[0], out=tmp_path / "run")
    assert saved(icvit.pretrain("minutes=9", *MICRO, data=data[0], out=tmp_path / "run"))["steps"] == 4


@pytest.mark.parametrize("setting", ["eval_every=null", "eval_every=1", "eval_every=3", "parallel=fsdp"])
@pytest.mark.slow
def test_the_minutes_hold_the_scores_too(setting, clock, data, tmp_path, monkeypatch):
    def score(*_):
        clock.now += 6
        return {}

    monkeypatch.setattr(KnnMonitor, "__call__", score)
    icvit.pretrain(*MICRO, setting, "minutes=1.5", data=data[0], out=tmp_path / "run")
    assert 72 <= clock.now <= 90
