"""The block on Triton kernels against the plain one in float64, and what happens when they fail."""

import copy

import pytest
import torch
import torch.nn.functional as F
from gpu_support import build, take_steps
from support import needs_gpu

from icvit import compiler, hardware
from icvit.models import fused_layers
from icvit.models.attention import Across
from icvit.models.config import ViTConfig
from icvit.models.vit import ViT

pytestmark = needs_gpu


@pytest.mark.parametrize("wanted", [None, 1, torch.tensor([0, 5, 17, 17, 40])], ids=["all", "first", "indices"])
@pytest.mark.parametrize("kept", [None, torch.tensor([[0, 2], [1, 2]]), torch.tensor([[2, 0, 2.0], [0, 2, 2]])])
@pytest.mark.parametrize("settings", [{"layerscale": 0.5}, {"swiglu": True, "qkv_bias": False}], ids=["mlp", "swiglu"])
def test_fused_cuda_blocks_follow_float64(settings, kept, wanted):
    model, tokens = ViT(ViTConfig(32, 2, 2, 4, 16, **settings)), torch.randn(3, 2, 7, 32)
    model.blocks[1].attn.alpha = torch.nn.Parameter(torch.tensor([0.3]))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)

    def run(device, precision):
        def moved(value):
            return value.to(device) if isinstance(value, torch.Tensor) else value

        dtype, own = hardware.weight_dtype(precision), copy.deepcopy(model)
        own.to(device, dtype)
        with compiler.compiling(device == "cuda"), hardware.autocast(torch.device(device), precision):
            outputs = own.encode(tokens.to(device, dtype), [moved(kept)] * 2, moved(wanted), Across())
        (outputs * torch.arange(outputs.numel(), device=device).view_as(outputs).sin()).sum().backward()
        return [each.double().cpu() for each in (outputs, *(weight.grad for weight in own.blocks.parameters()))]

    for actual, expected in zip(run("cuda", "bf16"), run("cpu", "fp64"), strict=True):
        assert (actual - expected).norm() <= 0.05 * expected.norm() + 0.05 * (expected.numel() == 1)


def failing(*arguments):
    raise RuntimeError("no kernel image\nand much else")


def without_its_gradient(inputs, weight, bias):
    outputs = F.gelu(F.linear(inputs, weight, bias))
    return 2 * outputs.detach() - outputs


@pytest.mark.parametrize(
    ("layer", "cause"), [(failing, "(no kernel image)"), (without_its_gradient, "(its gradient differs by")]
)
def test_a_compiled_cuda_step_that_fails_or_differs_goes_on_eagerly(sources, monkeypatch, capsys, layer, cause):
    expected = take_steps(*build(sources[:1], "finetune", "cuda", "bf16"), 3)
    monkeypatch.setattr(fused_layers, "linear_gelu", layer)
    logged = take_steps(*build(sources[:1], "finetune", "cuda", "bf16", compiled=True), 3)
    assert capsys.readouterr().err.count(f"the compiled step failed {cause}") == 1
    torch.testing.assert_close(logged, expected, rtol=1e-2, atol=1e-3)


def test_rounding_noise_in_an_untrained_cuda_model_is_no_reason_to_stop_compiling(sources):
    trainer, batches = build(sources, "pretrain dinov2 model.layerscale=1e-5", "cuda", "bf16", compiled=True)
    take_steps(trainer, batches, 1)
    assert trainer.compiled
