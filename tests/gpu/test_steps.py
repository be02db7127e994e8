"""Steps on each device that is present, against float64 on the CPU."""

import gc
import weakref

import pytest
import torch
from gpu_support import build, take_steps
from support import DEVICES, PRETENDING, needs_gpu
from torch.utils._python_dispatch import TorchDispatchMode

from icvit.data.loader import stream

RECIPES = [
    "pretrain ibot optimizer.kind=muon",
    "pretrain dino optimizer.kind=adamw model.layerscale=0.5",
    "pretrain ibot loss.targets=centering channels.count=2 model.image_size=48",
    "finetune chamaevit dcvit masking.channel_chance=0 distort={pad:2,rotate:1,warp:1,defocus:1}",
    "finetune dichavit chammi model.image_size=48",
]


def first_step(*arguments, **options):
    trainer, batches = build(*arguments, **options)
    (batch,) = stream(batches, range(1), 0, trainer.device)
    return trainer, batch


def loss_and_gradients(*arguments, **options):
    """After one step, AdamW's and Muon's averages are multiples of the gradient. Each optimiser's are one vector."""
    trainer, batch = first_step(*arguments, **options)
    logged = next(logged for logged in (trainer(batch, 1) for _ in range(20)) if not logged["skipped"])  # fp16's scale
    assert trainer.compiled == options.get("compiled", False)
    state = {tuple(name.split(".", 1)): value.flatten() for name, value in sorted(trainer.optimizer.state().items())}
    moments = [{name: value for (key, name), value in state.items() if key == kind} for kind in ("exp_avg", "momentum")]
    unseen = {name for name in trainer.optimizer.parameters if not any(name in each for each in moments)}
    assert not unseen
    return logged["loss"].item(), [torch.cat(list(each.values())).double().cpu() for each in moments if each]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 0.03), ("bf16", 0.2)])
@pytest.mark.parametrize(
    ("device", "compiled"), [("cpu", False), *(pytest.param("cuda", c, marks=needs_gpu) for c in (False, True))]
)
def test_a_step_follows_float64(sources, recipe, device, compiled, precision, tolerance):
    if device == "cuda" and not PRETENDING:
        tolerance = max(tolerance, 0.03)  # TF32 has the digits of fp16
    exact_loss, exact = loss_and_gradients(sources, recipe, "cpu", "fp64")
    loss, gradients = loss_and_gradients(sources, recipe, device, precision, compiled=compiled)
    assert loss == pytest.approx(exact_loss, rel=tolerance / 10)
    assert len(gradients) == (1 if "adamw" in recipe else 2)
    for gradient, expected in zip(gradients, exact, strict=True):
        assert (gradient - expected).norm() < tolerance * expected.norm()


class HostReads(TorchDispatchMode):
    """Collects the operations that make the host wait for a tensor's values."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        by_position = operation is torch.ops.aten.index.Tensor and all(
            i is None or i.dtype != torch.bool for i in args[1]
        )
        if reads and not by_position:
            self.seen.append(operation)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("device", DEVICES)
def test_the_host_reads_no_tensor_during_a_step(sources, recipe, device):
    trainer, batch = first_step(sources, recipe, device, "bf16")
    with HostReads() as reads:
        loss = trainer(batch, 1)["loss"]
        assert not reads.seen
        loss.item()
    assert reads.seen


@pytest.mark.parametrize("recipe", ["pretrain recompute=true", "finetune dcvit"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_trainer_is_freed_without_the_garbage_collector(sources, recipe, device):
    """Or its memory would outlive it, and be freed in a forked loader worker."""
    take_steps(*build(sources, recipe, device, "fp32"), 1)  # an import that fails keeps its frames, and torch has some
    gc.disable()
    try:
        trainer, batches = build(sources, recipe, device, "fp32")
        take_steps(trainer, batches, 3)
        parts = [weakref.ref(part) for part in (trainer, trainer.optimizer, *trainer.objective.modules())]
        del trainer
        assert not [part() for part in parts if part() is not None]
    finally:
        gc.enable()


@needs_gpu
def test_tf32_is_on_within_a_cuda_step_and_off_after_it(sources):
    trainer, batch = first_step(sources, "pretrain", "cuda", "fp32")
    seen = []
    trainer.objective.register_forward_hook(lambda *_: seen.append(torch.backends.cuda.matmul.allow_tf32))
    trainer(batch, 1)
    assert seen == [True] and not torch.backends.cuda.matmul.allow_tf32
