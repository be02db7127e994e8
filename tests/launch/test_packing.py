"""`icvit launch ... shards`: many processes, one set."""

import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tifffile
from cluster_support import wait_for
from submitit.core.utils import UncompletedJobError

from icvit.cli import program
from icvit.commands.shards import shards
from icvit.data.shards import Source
from icvit.errors import UserError
from icvit.launch import queue
from icvit.launch.packing import PackingJob
from icvit.packing import pack as packing

OPTIONS = {"tile": 4, "split": "60,20,20", "name": "cells"}
WORDS = ["shards", "set", "--out", "out", *(f"--{key}={value}" for key, value in OPTIONS.items())]
# As a plugin, it holds up the first process that writes a shard.
STALLING = """
import os, time
from icvit.packing import writer

def stalling(path, writing=writer.writing_tar):
    try:
        with open("stalled", "x") as file:
            file.write(str(os.getpid()))
    except FileExistsError:
        return writing(path)
    time.sleep(600)

writer.writing_tar = stalling
"""


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(queue, "PAUSE_SECONDS", (0.005, 0.02))
    for number in range(15):
        pixels = np.random.default_rng(number).integers(0, 4096, (2, 8, 12), np.uint16)
        (path := Path("set", "ab"[number % 2], f"{number}.tif")).parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, pixels, imagej=True, metadata={"axes": "CYX"})


@pytest.fixture
def launch(capsys):
    def launch(site, *words):
        Path("site.yaml").write_text(site)
        capsys.readouterr()
        program.main(["launch", "site.yaml", *words], "icvit", standalone_mode=False)
        return capsys.readouterr().out

    return launch


def files(folder):
    paths = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def assert_as_by_one_process():
    shards("set", "alone", workers=0, **OPTIONS)
    assert files("out") == files("alone")


class Lost(BaseException):
    pass


WRITE_SHARD, written, fatal = packing.write_shard, [], set()


def mortal_write_shard(task):
    written.append(task.name)
    if len(written) in fatal:
        raise Lost
    return WRITE_SHARD(task)


@pytest.fixture
def take_part(monkeypatch):
    """Threads stand in for processes. They are lost in the writes that `deaths` counts."""
    monkeypatch.setattr("icvit.packing.plan.SHARD_SAMPLES", 8)
    monkeypatch.setattr(packing, "write_shard", mortal_write_shard)
    Path("queue").mkdir()
    job = PackingJob({"source": "set", "out": "out", **OPTIONS}, Path.cwd(), Path("queue"), 1)

    def process():
        with suppress(Lost):
            job.take_part()

    def take_part(count, deaths):
        written.clear(), fatal.clear(), fatal.update(deaths)
        threads = [threading.Thread(target=process) for _ in range(count)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        return job.ending.read_text() if job.ending.exists() else None

    return take_part


def test_a_lost_process_costs_only_its_own_part(take_part):
    assert take_part(4, deaths={2, 5, 9}) == ""
    assert len(written) == len(list(Path("out").glob("*.tar"))) + 3
    assert_as_by_one_process()


def test_a_lost_leader_is_followed_by_one_that_resumes(take_part, capsys):
    assert take_part(1, deaths={4}) is None
    assert take_part(1, deaths=()) == ""
    assert "Resuming: 3 of" in capsys.readouterr().err
    assert_as_by_one_process()


def test_a_part_that_ends_every_process_is_given_up(tmp_path):
    queue._save(task := tmp_path / "0.task", (sys.exit, 1))
    for _ in range(queue.MOST_TRIES):
        with pytest.raises(SystemExit):
            queue.Queue(tmp_path, 1).help()
    assert "ended 3 processes" in str(queue._outcome(task, task.read_bytes()))


def test_the_leader_goes_on_when_its_queue_is_deleted():
    results = queue.Queue(Path("queue"), 2).map(abs, range(-20, 0))
    first = next(results)
    shutil.rmtree("queue")
    assert [first, *results] == list(range(20, 0, -1))


def test_a_job_that_cannot_requeue_blames_no_image(monkeypatch, request):
    def out_of_requeues(*_):
        raise UncompletedJobError("Job not requeued because: timed-out too many times.")

    def warned_amid_a_read(*arguments, read=tifffile.TiffFile.__init__, **options):
        if warnings:
            signal.raise_signal(warnings.pop())
        read(*arguments, **options)

    for number in (signal.SIGUSR2, signal.SIGTERM):
        request.addfinalizer(partial(signal.signal, number, signal.getsignal(number)))
    signal.signal(signal.SIGUSR2, out_of_requeues)
    warnings = [signal.SIGUSR2]
    monkeypatch.setattr(tifffile.TiffFile, "__init__", warned_amid_a_read)
    Path("set.csv").write_text("path\nset/a/0.tif\nset/a/2.tif\n")
    job = PackingJob({"source": "set.csv", "out": "out", "skip_bad": True}, Path.cwd(), Path("queue"), 1)
    with pytest.raises(SystemExit):
        job()
    assert not job.ending.exists() and not Path("out/manifest.json").exists()


def test_a_launch_with_nothing_to_pack_still_renames_the_set(launch):
    shards("set", "out", workers=0, **OPTIONS)
    assert launch("executor: local\n", *WORDS, "--name=nuclei") == ""
    assert Source("out").name == "nuclei" and not Path("icvit-logs").exists()


def test_a_bad_image_ends_all_with_its_name(take_part):
    Path("set/a/0.tif").write_bytes(b"")
    assert "0.tif: it is empty" in take_part(2, deaths=())


def test_a_launch_is_checked_first_and_asks_for_no_gpu(launch):
    site = "nodes: 4\ngpus_per_node: 2\ncpus_per_task: 3\n"
    script = launch(site, "--dry-run", *WORDS)
    assert all(line in script for line in ("--array=0-1", "--nodes=1", "--ntasks-per-node=6")) and "gpu" not in script
    with pytest.raises(UserError, match="cannot be swept"):
        launch(site, "--sweep", "seed=0,1", *WORDS)
    Path("set/a/0.tif").write_bytes(b"")
    with pytest.raises(UserError, match="Nothing was queued"):
        launch(site, "--dry-run", *WORDS)
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_local_launch_packs_and_then_has_nothing_to_do(launch):
    launch("executor: local\ncpus_per_task: 2\n", *WORDS)
    assert_as_by_one_process()
    launch("executor: local\n", *WORDS)
    assert len(list(Path("icvit-logs").glob("shards-*"))) == 1


@pytest.mark.slow
def test_an_array_on_slurm_writes_the_same_set_though_a_job_is_killed(slurm, launch):
    Path("stalling.py").write_text(STALLING)
    setup = f"export PYTHONPATH={Path.cwd()}:$PYTHONPATH ICVIT_PLUGINS=stalling"
    jobs = launch(f"partition: main\ncpus_per_task: 1\ntime: 00:20:00\nsetup: {setup}\n", *WORDS).split()
    wait_for(lambda: len(list(Path("out/.packing").glob("*.json"))) == 2, pause=0.1)
    kept = {path.name: path.stat().st_mtime_ns for path in Path("out/.packing").glob("*.tar")}
    os.kill(int(Path("stalled").read_text()), signal.SIGKILL)
    assert sorted(map(slurm.ending, jobs)) == ["COMPLETED", "FAILED"]
    assert len(kept) == 2 and kept == {name: Path("out", name).stat().st_mtime_ns for name in kept}
    assert_as_by_one_process()
