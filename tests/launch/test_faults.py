"""Kills, signals, dead processes and full disks, with real processes."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from cluster_support import FINETUNE, PRETRAIN, data_options, logged_step, losses, wait_for, wait_for_step
from support import assert_same_tensors, final_tensors, finish, icvit

from icvit import tensorfile
from icvit.commands.inspect_run import inspect_run
from icvit.commands.train import finetune, pretrain
from icvit.errors import UserError
from icvit.runs import status
from icvit.runs.run import Run

pytestmark = pytest.mark.slow

ENDLESS = [*PRETRAIN, "steps=100000", "eval_every=0"]
KILLS = 10


def is_saving(run):
    return any((run / "checkpoints").glob(".*"))


def freeze_during_a_save(process, run):
    while True:
        wait_for(lambda: is_saving(run), pause=0.0005)
        process.suspend()
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
        time.sleep(0.05)  # for a call that the writing thread is in
        if is_saving(run):
            return
        process.resume()


@pytest.mark.parametrize(("job", "settings"), [(pretrain, PRETRAIN), (finetune, FINETUNE)])
def test_a_run_killed_at_ten_random_moments_equals_an_unbroken_one(data, tmp_path, job, settings):
    settings, run, rng = [*settings, "steps=120", "checkpoint_every=3"], tmp_path / "killed", random.Random(0)
    processes = multiprocessing.get_context("forkserver")  # real processes that need not each import torch
    processes.set_forkserver_preload(["torch._dynamo", "icvit.methods.dino.method", "icvit.methods.supervised.method"])
    for kill in range(KILLS):
        process = processes.Process(target=job, args=settings, kwargs={"data": data, "out": run}, daemon=True)
        process.start()
        wait_for(lambda starts=kill: status.Status(Run(run)).read()["starts"] > starts)
        if kill:  # the first comes before any checkpoint
            wait_for_step(run, (Run(run).last_step() or 0) + rng.randint(4, 7))
        if kill % 3 == 1:
            freeze_during_a_save(psutil.Process(process.pid), run)
        else:
            time.sleep(rng.uniform(0, 0.03))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL and inspect_run(run)["state"] == "killed"
        assert is_saving(run) or kill % 3 != 1
    job(*settings, data=data, out=run)
    whole = job(*settings, "checkpoint_every=1000", data=data, out=tmp_path / "whole")
    assert_same_tensors(final_tensors(run), final_tensors(whole))
    assert losses(run) == losses(whole) and inspect_run(run)["restarts"] == KILLS
    assert len(list((run / "checkpoints").iterdir())) == 2


def test_a_live_run_keeps_others_out_saves_by_the_clock_and_stops_on_ctrl_c(start, data, tmp_path, monkeypatch):
    process = start("pretrain", *ENDLESS, "workers=2", "checkpoint_minutes=0.003", "--data", data[0], "--out", tmp_path)
    wait_for_step(tmp_path, 1, process)
    monkeypatch.setattr(status, "LOCK_SECONDS", 0.1)
    with pytest.raises(UserError, match="is in use by a process on"):
        pretrain(*ENDLESS, data=data[:1], out=tmp_path)
    wait_for(Run(tmp_path).checkpoints)
    assert Run(tmp_path).last_step() < 1000 and inspect_run(tmp_path)["state"] == "running"
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does: the workers get it too
    messages = process.communicate()[1]
    assert process.returncode == 130 and "Traceback" not in messages, messages
    assert f"Stopped by SIGINT and saved step {logged_step(tmp_path)}." in messages
    report = inspect_run(tmp_path)
    assert (report["state"], report["checkpoint_step"], report["errors"]) == ("stopped", report["step"], [])


def ranks_of(launcher):
    return {int(child.environ()["RANK"]): child for child in launcher.children() if "RANK" in child.environ()}


def test_a_signal_to_one_rank_stops_all_and_a_dead_rank_ends_the_job(start, data, tmp_path):
    words = ["pretrain", *ENDLESS, "workers=1", "--data", data[0], "--out", tmp_path]
    launcher = start(*words, processes=2)
    wait_for_step(tmp_path, 2, launcher)
    os.killpg(ranks_of(launcher)[1].pid, signal.SIGTERM)
    assert "Stopped by SIGTERM and saved step" in launcher.communicate(timeout=200)[1]
    stopped = inspect_run(tmp_path)
    assert (stopped["state"], stopped["checkpoint_step"], stopped["errors"]) == ("stopped", stopped["step"], [])

    launcher = start(*words, processes=2)
    wait_for_step(tmp_path, stopped["step"] + 2, launcher)
    family = launcher.children(recursive=True)
    ranks_of(launcher)[1].kill()
    launcher.communicate(timeout=200)
    wait_for(lambda: not any(map(is_alive, family)), seconds=60)
    failed = inspect_run(tmp_path)
    assert launcher.returncode == 1 and (failed["state"], failed["restarts"]) == ("failed", 1)
    assert [error["rank"] for error in failed["errors"]] == [0]


def test_a_dead_worker_ends_the_job_and_inspect_shows_its_error(start, data, tmp_path):
    launcher = start("pretrain", *ENDLESS, "workers=2", "--data", data[0], "--out", tmp_path, processes=2)
    wait_for_step(tmp_path, 2, launcher)
    family = launcher.children(recursive=True)
    (worker, *_) = [worker for server in ranks_of(launcher)[1].children() for worker in server.children()]
    worker.kill()
    launcher.communicate(timeout=200)
    assert launcher.returncode == 1
    wait_for(lambda: not any(map(is_alive, family)), seconds=60)
    shown = icvit("inspect", tmp_path).stdout
    assert "; failed, at step" in shown
    assert any(line.startswith("Last error of rank 1") and "DataLoader worker" in line for line in shown.splitlines())


def test_workers_in_a_process_group_inherit_no_held_lock_and_do_not_run_the_script_again():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = finish([*launcher, Path(__file__).with_name("held_lock.py")], seconds=90)
    assert done.returncode == 0 and done.stdout.count("[0, 1, 2]") == done.stdout.count("started") == 2, done.stderr


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_diverging_run_stops_on_all_ranks_and_saves_no_bad_weights(data, tmp_path):
    settings = [*PRETRAIN, "optimizer.lr=1e30", "checkpoint_every=1", "eval_every=0"]
    icvit("pretrain", *settings, "--data", data[0], "--out", tmp_path, processes=2, code=1)
    report = inspect_run(tmp_path)
    assert report["state"] == "failed" and "not finite" in report["errors"][0]["message"] and report["step"] < 20
    assert {row["skipped"] for row in Run(tmp_path).metrics()} == {0, 1}  # never one half
    assert all(tensor.isfinite().all() for tensor in final_tensors(tmp_path).values())


def test_a_full_disk_leaves_the_last_checkpoint_whole(data, unbroken, tmp_path):
    run = Run(shutil.copytree(unbroken, tmp_path / "run"))
    run.checkpoints()[-1].unlink()
    (kept,) = run.checkpoints()
    before = kept.read_bytes()

    def leave_room_for_half_a_checkpoint():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, len(before) // 2))

    words = ["pretrain", *PRETRAIN, "checkpoint_every=1", *data_options(data), "--out", run.folder]
    done = icvit(*words, code=2, preexec_fn=leave_room_for_half_a_checkpoint)
    assert "Free some space" in done.stderr and "Traceback" not in done.stderr
    assert list(kept.parent.iterdir()) == [kept] and kept.read_bytes() == before
    assert inspect_run(run.folder)["state"] == "failed"
    assert_same_tensors(final_tensors(pretrain(*PRETRAIN, data=data, out=run.folder)), final_tensors(unbroken))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda content: content[:-100],
        lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
        bytes.upper,
    ],
    ids=["cut", "one bit", "header"],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(data, unbroken, tmp_path, capsys, spoil):
    run = Run(shutil.copytree(unbroken, tmp_path / "run"))
    older, newest = run.checkpoints()
    newest.write_bytes(spoil(newest.read_bytes()))
    pretrain(*PRETRAIN, data=data, out=run.folder)
    assert f"{newest} is damaged. Going back to {older.name}." in capsys.readouterr().err
    assert_same_tensors(final_tensors(run.folder), final_tensors(unbroken))
    assert newest.with_suffix(".damaged").exists()
    for path in run.checkpoints():
        path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(UserError, match="Every checkpoint"):
        pretrain(*PRETRAIN, data=data, out=run.folder)
    assert len(run.checkpoints()) == 2


def test_weights_that_are_not_finite_are_never_written(data, unbroken, tmp_path):
    run = Run(shutil.copytree(unbroken, tmp_path / "run"))
    older, newest = run.checkpoints()
    newest.unlink()
    tensors = tensorfile.read_tensors(older)
    tensors["task.teacher.backbone.mask_token"][0, 0] = float("inf")  # no loss reads it
    tensorfile.write(older, tensors, tensorfile.read_header(older))
    with pytest.raises(UserError, match=r"did not save it: task\.teacher\.backbone\.mask_token is not finite"):
        pretrain(*PRETRAIN, data=data, out=run.folder)
    assert run.checkpoints() == [older]


def test_checkpoints_can_be_read_by_whoever_can_read_the_run(unbroken):
    assert Run(unbroken).checkpoints()[-1].stat().st_mode == Run(unbroken).config_file.stat().st_mode
