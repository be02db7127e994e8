"""`icvit launch` on a real Slurm of two nodes."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
from cluster_support import FINETUNE, PRETRAIN, data_options, logged_step, losses, wait_for, wait_for_step
from support import assert_same_tensors, final_tensors, pack_stripes

from icvit.cli import program
from icvit.commands.embed import embed
from icvit.commands.evaluate import evaluate
from icvit.commands.inspect_run import inspect_run
from icvit.errors import UserError
from icvit.launch.site import Site
from icvit.launch.sweep import Command
from icvit.launch.task import LaunchedJob
from icvit.runs.run import Run

pytestmark = pytest.mark.slow


@pytest.fixture
def launch(slurm, tmp_path, capsys, monkeypatch):
    """Launches on both nodes, from the test's folder, and returns the ids of the jobs."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site.yaml").write_text("partition: main\nnodes: 2\ncpus_per_task: 1\ntime: 00:20:00\n")

    def launch(*words):
        capsys.readouterr()
        program.main(["launch", "site.yaml", *map(str, words)], "icvit", standalone_mode=False)
        return capsys.readouterr().out.split()

    return launch


def tasks_of(slurm, job):
    """The processes of a job of the private cluster."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if (process.info["cmdline"] or [])[:1] == [sys.executable]
        and "submitit.core._submit" in process.info["cmdline"]
        if (process.environ().get("SLURM_CONF"), process.environ().get("SLURM_JOB_ID")) == (str(slurm.config), job)
    ]


def warn_of_the_time_limit(slurm, job):
    slurm("scancel", "--signal=USR2", job)
    slurm("scancel", "--signal=CONT", job)


def lose_a_node(slurm, job):
    slurm("scontrol", "update", "nodename=n2", "state=down", "reason=test")
    slurm("scontrol", "update", "nodename=n2", "state=resume")


def preempt(slurm, job, grace_seconds=0):
    slurm("scontrol", "update", "partition=main", f"GraceTime={grace_seconds}")
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")


@pytest.mark.parametrize(
    ("words", "interruptions"),
    [
        (["pretrain", *PRETRAIN], [warn_of_the_time_limit, lose_a_node]),
        (["finetune", *FINETUNE], [partial(preempt, grace_seconds=900), preempt]),
    ],
    ids=["pretrain", "finetune"],
)
def test_a_requeued_run_equals_an_unbroken_one(slurm, launch, data, tmp_path, words, interruptions):
    (tmp_path / "mine.yaml").write_text("seed: 3")
    words = [*words, "mine.yaml", *data_options(data)]
    (job,), (other,) = launch(*words, "--out", "broken"), launch("--site", "sbatch.hold=true", *words, "--out", "whole")
    with pytest.raises(UserError, match=f"in use by Slurm job {other}"):
        launch(*words, "--out", "whole")
    (tmp_path / "mine.yaml").write_text("seed: 4")  # too late to reach the jobs
    broken, whole, saved = tmp_path / "broken", tmp_path / "whole", 0
    for interrupt in interruptions:
        wait_for_step(broken, saved + 5)
        for task in tasks_of(slurm, job):
            task.suspend()  # or a fast machine would finish first; Slurm sends SIGCONT with its SIGTERM
        assert (inspect_run(broken)["state"], inspect_run(whole)["state"]) == ("running", "queued")
        interrupt(slurm, job)
        slurm.release(job)
        assert saved + 5 <= Run(broken).last_step() < 80
        saved = Run(broken).last_step()
    slurm("scontrol", "release", other)
    assert slurm.ending(job) == slurm.ending(other) == "COMPLETED"
    assert_same_tensors(final_tensors(broken), final_tensors(whole))
    assert losses(broken) == losses(whole) and len(losses(whole)) == 80
    report = inspect_run(broken)
    assert (report["state"], report["restarts"], report["errors"]) == ("finished", 2, [])
    log = (broken / "logs" / f"{job}_0_log.err").read_text()
    assert "Running on 2 x cpu" in log and f"Resuming after step {saved}." in log
    assert launch(*words, "seed=3", "--out", "whole") == []  # it has finished


def test_a_cancelled_run_saves_and_stays_cancelled(slurm, launch, data, tmp_path):
    (job,) = launch("pretrain", *PRETRAIN, "steps=100000", "workers=1", "--data", data[0], "--out", "run")
    wait_for_step(tmp_path / "run", 5)
    slurm("scancel", job)
    assert slurm.ending(job) == "CANCELLED" and "Restarts=0" in slurm("scontrol", "show", "job", job)
    report = inspect_run(tmp_path / "run")
    assert report["state"] == "stopped" and report["checkpoint_step"] == logged_step(tmp_path / "run") >= 5


def test_a_time_warning_that_comes_late_does_not_bring_a_cancelled_job_back(slurm, monkeypatch):
    job = slurm("sbatch", "--parsable", "--output=/dev/null", "--wrap=sleep 100")
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    monkeypatch.setenv("SLURM_JOB_ID", job)
    task = LaunchedJob(print, Command("pretrain", {}), Site(), Path(), is_training=True)
    wait_for(lambda: slurm.state(job) == "RUNNING", pause=0.2)
    assert task.checkpoint() is not None
    slurm("scancel", job)
    assert task.checkpoint() is None


def test_a_sweep_is_an_array_whose_jobs_refuse_data_that_has_changed(slurm, launch, data, tmp_path):
    pack_stripes(tmp_path / "plate", ["dna"], "uint8", (16, 16))
    shutil.copytree(data[0], tmp_path / "cells")
    held = ["--site", "nodes=1", "--site", "sbatch.hold=true"]
    jobs = launch(*held, "--sweep", "data=cells,plate", "pretrain", *PRETRAIN, "steps=2", "--out", "table")
    array = jobs[0].removesuffix("_0")
    assert jobs == [f"{array}_0", f"{array}_1"]
    shutil.rmtree(tmp_path / "plate")
    shutil.copytree(data[1], tmp_path / "plate")
    slurm("scontrol", "release", array)
    assert [slurm.ending(job) for job in jobs] == ["COMPLETED", "FAILED"]
    good, bad = (inspect_run(tmp_path / "table" / f"data-{name}") for name in ("cells", "plate"))
    assert (good["state"], good["data"], bad["state"]) == ("finished", ["cells"], "failed")
    assert "was started differently" in bad["errors"][0]["message"]


def test_embed_and_eval_give_on_two_nodes_what_they_give_here(slurm, launch, data, pretrained, tmp_path):
    inputs = ["precision=fp64", "--weights", pretrained, "--data", data[0]]
    (embedding,), (scoring,) = (
        launch("embed", *inputs, "--out", "two.parquet"),
        launch("eval", "knn", *inputs, "--json"),
    )
    here = pq.read_table(embed("precision=fp64", weights=pretrained, data=data[0], out=tmp_path / "one.parquet"))
    (score,) = evaluate("knn", "precision=fp64", weights=[pretrained], data=data[:1])
    assert slurm.ending(embedding) == slurm.ending(scoring) == "COMPLETED"
    there = pq.read_table(tmp_path / "two.parquet")
    assert there["Metadata_id"] == here["Metadata_id"]
    assert there["dna_3"].to_pylist() == pytest.approx(here["dna_3"].to_pylist(), abs=1e-6)
    lines = (tmp_path / "icvit-logs" / f"{scoring}_0_log.out").read_text().splitlines()
    (result,) = (json.loads(line) for line in lines if line.startswith("{"))
    assert (result["accuracy"], result["samples"]) == (score["accuracy"], score["samples"])


def test_a_job_that_slurm_refuses_leaves_no_run_in_the_way(slurm, launch, data, tmp_path):
    words = ["pretrain", *PRETRAIN, "--data", data[0], "--out", "run"]
    with pytest.raises(UserError, match=r"(?s)Slurm refused.*invalid partition"):
        launch("--site", "partition=gpu", *words)
    assert not Run(tmp_path / "run").exists()
    (job,) = launch("--site", "sbatch.hold=true", *words, "seed=1")
    slurm("scancel", job)
    wait_for(lambda: inspect_run(tmp_path / "run")["state"] == "stopped", pause=0.2)
