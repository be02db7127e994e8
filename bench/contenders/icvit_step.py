"""icvit's pretraining step alone: from raw planes on the device to updated weights."""

import itertools
import sys
from pathlib import Path

from bench.contenders import run_steps
from icvit import hardware
from icvit.commands.train import open_run
from icvit.data.loader import stream
from icvit.training.trainer import make_trainer


def main(data, metrics, *settings):
    device = hardware.pick_device()
    request = open_run("pretrain", *settings, data=data, out=Path(metrics).with_suffix(""))
    job, config = request.build(device), request.config
    trainer = make_trainer(job, device)
    batches = itertools.cycle(list(stream(job.batches, range(2), 0, device)))
    run_steps(lambda: trainer(next(batches), 1)["loss"], config.steps, config.log_every, metrics)


if __name__ == "__main__":
    main(*sys.argv[1:])
