"""A CUDA graph repeats recorded kernels on the same memory, and runs no Python. So does `Tape`, on a CPU."""

import contextlib
from unittest import mock

import pytest
import torch
from support import needs_gpu
from test_devices import build
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from icvit.data.loader import stream
from icvit.training.replay import WARMUP_STEPS, Replayed

STEPS = WARMUP_STEPS + 4
RECIPES = ["pretrain dinov2", "pretrain ibot loss.targets=centering accumulate=2 optimizer.kind=muon"]


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for operation, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor):
                    old.data.copy_(new)


def train(sources, recipe, device, replayed):
    """The teacher's temperature, the rates and the images all change from step to step."""
    stepper, batches = build(sources, f"{recipe} steps=20 cuda_graph={replayed}", device, "fp32")
    if replayed and device == "cpu":
        stepper.gradients = Replayed(stepper.gradients, list(stepper.task.parameters()))
    assert isinstance(stepper.gradients, Replayed) == replayed
    logged = [stepper(batch, step) for step, batch in enumerate(stream(batches, range(STEPS), 0, stepper.device))]
    return stepper, {"logged": logged, "state": stepper.state(), "report": stepper.task.report()}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_depends_on_nothing_that_a_recording_would_freeze(sources, recipe):
    with mock.patch.multiple(
        torch.cuda,
        CUDAGraph=Tape,
        graph=lambda tape, **options: tape,
        Stream=mock.Mock,
        current_stream=mock.Mock,
        stream=contextlib.nullcontext,
    ):
        stepper, replayed = train(sources, recipe, "cpu", True)
    assert stepper.gradients.graph.replays == STEPS - WARMUP_STEPS
    torch.testing.assert_close(replayed, train(sources, recipe, "cpu", False)[1], rtol=0, atol=0)


@needs_gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_cuda_graph_takes_the_same_steps(sources, recipe):
    replayed, plain = (train(sources, recipe, "cuda", replayed)[1]["logged"] for replayed in (True, False))
    torch.testing.assert_close(replayed, plain, rtol=1e-3, atol=1e-4)
