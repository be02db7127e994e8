"""Runs that last a few seconds, and ways to watch them."""

import socket
import time

from support import MICRO, MODEL

from icvit.runs.run import Run

BASICS = ["steps=80", "eval_every=30", "batch_size=8", "precision=fp32", "compile=false", "workers=0", "log_every=1"]
PRETRAIN = [*MICRO, *BASICS]
FINETUNE = [*MODEL, "dcvit", "keep=best", *BASICS]


def data_options(addresses):
    return [word for address in addresses for word in ("--data", address)]


def wait_for(condition, seconds=180, pause=0.005):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)


def logged_step(run):
    rows = Run(run).metrics()
    return rows[-1]["step"] if rows else -1


def wait_for_step(run, step, process=None):
    wait_for(lambda: logged_step(run) >= step or (process and process.poll() is not None), pause=0.02)
    assert logged_step(run) >= step, process.communicate()[1]


def losses(run):
    return {row["step"]: row["loss"] for row in Run(run).metrics() if "loss" in row}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
