"""Prints the counts of full-size steps on an H100, as JSON. They are no times.

python -m bench.simulation.count STEPS pretrain|finetune SHARDS[,SHARDS] [SETTING ...]
python -m bench.simulation.count STEPS lightly eager|compiled
"""

import json
import sys
import tempfile

import torch
from torch.utils._pytree import tree_map_only

from bench.simulation.compiler import compiling_for_h100, on_gpu
from bench.simulation.driver import GPU

CPU = torch.device("cpu")
PEER_BATCH_SIZE = 256


def icvit(steps, command, data, *settings):
    """A model on the host, its batches, and what makes its step once it is on the GPU."""
    from icvit.commands.train import open_run
    from icvit.console import hushed
    from icvit.training.trainer import Trainer

    with hushed(), tempfile.TemporaryDirectory() as out:
        request = open_run(command, *settings, "cuda_graph=false", data=data.split(","), out=out)
        job = request.build(CPU)

    def make_step(census):
        job.objective.to = lambda *_: job.objective  # tensors without data cannot be moved again
        trainer = Trainer(job.objective, request.config, GPU, request.config.compile != "false")
        trainer.compiled_unchecked = False  # that check needs values, and a failure here should show its traceback
        trainer._stop_compiling = _raise
        return lambda batch: trainer(batch, 1)

    return job.objective, [job.batches(step) for step in range(steps)], make_step


def _raise(error):
    raise error


def lightly(steps, _, mode):
    """It is given its crops, which its loader's workers make."""
    from bench.contenders import lightly_dinov2 as peer

    torch.manual_seed(0)
    model, masks = peer.Dinov2(224, 16), peer.draw_masks(PEER_BATCH_SIZE, 14, CPU)
    batch = torch.empty(2 * PEER_BATCH_SIZE, 1, 224, 224), torch.empty(8 * PEER_BATCH_SIZE, 1, 96, 96), masks
    masked = int(masks.sum())

    def make_step(census):
        census.masked = masked
        return peer.make_step(model, GPU, mode == "compiled")

    return model, [batch] * steps, make_step


def count(steps, command, *arguments):
    """Of the last step; `graphs` are how many have been compiled by the end of each step."""
    model, batches, make_step = (lightly if command == "lightly" else icvit)(int(steps), command, *arguments)
    with compiling_for_h100() as (census, without_data), without_data:
        model._apply(on_gpu)
        step, graphs = make_step(census), []
        for batch in tree_map_only(torch.Tensor, on_gpu, batches):
            census.counts.clear()
            census.bytes_by_kernel.clear()
            with census:
                step(batch)
            graphs.append(census.graphs)
    return {"graphs": graphs, **census.counts, "bytes_by_kernel": dict(census.bytes_by_kernel.most_common())}


if __name__ == "__main__":
    print(json.dumps(count(*sys.argv[1:]), indent=1))
