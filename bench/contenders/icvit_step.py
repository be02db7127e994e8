"""icvit's pretraining step alone: from raw planes on the device to updated weights."""

import itertools
import sys
from pathlib import Path

from bench.contenders import run_steps
from icvit import hardware
from icvit.data.loader import stream
from icvit.jobs.pretrain import Pretraining, rehearse
from icvit.jobs.train import make_stepper


def main(data, metrics, *settings):
    device, request = hardware.pick_device(), rehearse(*settings, data=data, out=Path(metrics).with_suffix(""))
    job, config = Pretraining(request.config, request.sources, None, device), request.config
    stepper = make_stepper(job, config, device)
    batches = itertools.cycle(list(stream(job.batches, range(2), 0, device)))
    run_steps(lambda: stepper(next(batches), 1)["loss"], config.steps, config.log_every, metrics)


if __name__ == "__main__":
    main(*sys.argv[1:])
