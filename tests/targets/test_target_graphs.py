"""Steps on numbers and label rasters, replayed as CUDA graphs."""

import pytest
import torch
from support import PRETENDING, needs_gpu
from target_support import TRAINING

from icvit.commands.train import dry_run
from icvit.data.loader import stream
from icvit.training.trainer import Trainer

pytestmark = needs_gpu


@pytest.mark.parametrize(
    ("data", "settings"), [("fields", ["distort={pad: 2, rotate: 1}", "loss.balance=true"]), ("areas", [])]
)
def test_cuda_graphs_take_the_same_steps(data, settings, request, tmp_path):
    def losses(graphs):
        words = "dcvit", *TRAINING, *settings, "steps=8", f"cuda_graph={graphs}"
        run = dry_run("finetune", *words, data=request.getfixturevalue(data).address, out=tmp_path)
        method = run.build(torch.device("cpu"))
        trainer = Trainer(method.objective, run.config, torch.device("cuda"), False)
        logged = [
            trainer(batch, step) for step, batch in enumerate(stream(method.batches, range(8), 0, trainer.device))
        ]
        assert bool(trainer.graphs and trainer.graphs.captured) == graphs
        return torch.stack([row["loss"] for row in logged])

    torch.testing.assert_close(losses(True), losses(False), rtol=0 if PRETENDING else 0.02, atol=0)
