"""Steps on each device that is present, against float64 on the CPU. bench/gpu.sh runs these first."""

import shutil

import pytest
import torch
from support import BASICS, DEVICES, MICRO, MODEL, final_tensors, needs_gpu
from torch.utils._python_dispatch import TorchDispatchMode

from icvit import config as configs
from icvit.data.loader import stream
from icvit.data.order import source_shares
from icvit.jobs.finetune import Finetuning
from icvit.jobs.pretrain import pretrain, pretraining_batches
from icvit.models.vit import ViT
from icvit.tasks.distillation import Distillation
from icvit.tasks.distillation_config import PretrainConfig
from icvit.tasks.supervised_config import FinetuneConfig
from icvit.training.run import Run
from icvit.training.stepper import Stepper

RECIPES = [
    "pretrain ibot optimizer.kind=muon",
    "pretrain dino optimizer.kind=adamw model.layerscale=0.5",
    "pretrain ibot loss.targets=centering channels.count=2 model.image_size=48",
    "finetune chamaevit dcvit masking.channel_chance=0 distort={pad:2,rotate:1,warp:1,defocus:1}",
    "finetune dichavit chammi model.image_size=48",
]


def build(sources, recipe, device, precision, compiled=False):
    """A stepper, and what makes its batches."""
    job, *words = (word.replace(":", ": ") for word in recipe.split())
    torch.manual_seed(0)
    if job == "pretrain":
        config = configs.load(PretrainConfig, [*MICRO, *words, f"precision={precision}"])
        config.resolve(0)
        task = Distillation(config, ViT(config.model))
        batches = pretraining_batches(config, sources, source_shares(sources, {}))
    else:
        config = configs.load(FinetuneConfig, [*MODEL, *BASICS, *words, f"precision={precision}"])
        config.resolve(1)
        finetuning = Finetuning(config, sources, None, torch.device("cpu"))
        task, batches = finetuning.task, finetuning.batches
    return Stepper(task, config, torch.device(device), compiled), batches


def first_step(*arguments, **options):
    stepper, batches = build(*arguments, **options)
    (batch,) = stream(batches, range(1), 0, stepper.device)
    return stepper, batch


def loss_and_gradient(*arguments, **options):
    stepper, batch = first_step(*arguments, **options)
    logged = next(logged for logged in (stepper(batch, 1) for _ in range(20)) if not logged["skipped"])  # fp16's scale
    moments = [value for name, value in sorted(stepper.optimizer.state().items()) if name.startswith("exp_avg.")]
    return logged["loss"].item(), torch.cat([moment.flatten() for moment in moments]).double().cpu()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 0.03), ("bf16", 0.2)])
@pytest.mark.parametrize(
    ("device", "compiled"), [("cpu", False), *(pytest.param("cuda", c, marks=needs_gpu) for c in (False, True))]
)
def test_a_step_follows_float64(sources, recipe, device, compiled, precision, tolerance):
    exact_loss, exact = loss_and_gradient(sources, recipe, "cpu", "fp64")
    loss, gradient = loss_and_gradient(sources, recipe, device, precision, compiled=compiled)
    assert loss == pytest.approx(exact_loss, rel=tolerance / 10)
    assert (gradient - exact).norm() < tolerance * exact.norm()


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
    stepper, batch = first_step(sources, recipe, device, "bf16")
    with HostReads() as reads:
        loss = stepper(batch, 1)["loss"]
        assert not reads.seen
        loss.item()
    assert reads.seen


@needs_gpu
def test_a_compiled_cuda_run_resumes(data, tmp_path):
    """Within rounding, as a GPU adds up gradients in no fixed order."""
    settings = [*MICRO, "steps=12", "checkpoint_every=6", "compile=true", "workers=2"]
    whole = pretrain(*settings, data=data, out=tmp_path / "whole")
    resumed = shutil.copytree(whole, tmp_path / "resumed")
    Run(resumed).checkpoint_of(12).unlink()
    assert Run(resumed).last_step() == 6
    pretrain(*settings, data=data, out=resumed)
    torch.testing.assert_close(*(final_tensors(run, "task.teacher.") for run in (resumed, whole)), rtol=0, atol=1e-3)
