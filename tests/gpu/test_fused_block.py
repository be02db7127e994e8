"""The Triton kernels against plain torch in float64, and what happens when they fail."""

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
from icvit.models.fused_layers import Paths, Residual
from icvit.models.vit import ViT

pytestmark = needs_gpu


@pytest.fixture
def real_tiles(monkeypatch):
    """Several tiles and programs, of which the last are not full."""
    monkeypatch.setattr(fused_layers, "TILE_VALUES", 2048)
    monkeypatch.setattr(fused_layers, "TILE_COLUMNS", 128)


def assert_same_with_gradients(fast, plain, *shapes):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    on_gpu = [tensor.detach().float().cuda().requires_grad_() for tensor in inputs]
    expected, actual = plain(*inputs), fast(*on_gpu)
    upstream = [torch.randn_like(output) for output in expected]
    expected = (*expected, *torch.autograd.grad(expected, inputs, upstream))
    actual = (*actual, *torch.autograd.grad(actual, on_gpu, [each.float().cuda() for each in upstream]))
    torch.testing.assert_close([each.double().cpu() for each in actual], list(expected), rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("drop", ["none", "indices", "factors"])
def test_cuda_sum_and_layer_norm(real_tiles, drop):
    before, after = ([0, 2, 3], [1, 2, 3, 4]) if drop == "indices" else (range(5), range(5))
    factors = torch.tensor([2, 0, 2, 2, 0.0]) if drop == "factors" else torch.ones(5)

    def paths(images):
        slots = torch.tensor([images.index(image) if image in images else -1 for image in range(5)]).cuda()
        return (
            Paths(slots, len(images))
            if drop == "indices"
            else Paths(factors=factors.cuda() if drop != "none" else None)
        )

    def fast(tokens, branch, bias):
        residual = Residual(tokens, branch, bias, paths(before))
        alone = fused_layers.add_and_normalize(Residual(tokens), paths(after), 0.01, torch.float32)
        return (
            *fused_layers.add_and_normalize(residual, paths(after), 0.01, torch.float32),
            fused_layers.add(residual),
            *alone,
        )

    def plain(tokens, branch, bias):
        rows = [row + 0 for row in tokens]
        for place, image in enumerate(before):
            rows[image] = rows[image] + 5 / len(before) * factors[image] * (branch[place] + bias)
        summed = torch.stack(rows)
        normed = [F.layer_norm(each[list(after)], (200,), eps=0.01) for each in (summed, tokens)]
        return summed, normed[0], summed * 1, tokens * 1, normed[1]

    assert_same_with_gradients(fast, plain, (5, 2, 7, 200), (len(before), 2, 7, 200), (200,))


def test_cuda_linear_layers(real_tiles):
    def fast(*layer):
        return fused_layers.linear_gelu(*layer), *fused_layers.linear_split(*layer, 3)

    def plain(inputs, weight, bias):
        outputs = inputs @ weight.T + bias
        return outputs * torch.special.ndtr(outputs), *outputs.chunk(3, dim=-1)

    assert_same_with_gradients(fast, plain, (3, 1, 25, 4), (3 * 136, 4), (3 * 136,))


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
    ("layer", "cause"), [(failing, "(no kernel image)"), (without_its_gradient, "(its update differs by")]
)
def test_a_compiled_cuda_step_that_fails_or_differs_goes_on_eagerly(sources, monkeypatch, capsys, layer, cause):
    expected = take_steps(*build(sources[:1], "finetune", "cuda", "bf16"), 3)
    monkeypatch.setattr(fused_layers, "linear_gelu", layer)
    logged = take_steps(*build(sources[:1], "finetune", "cuda", "bf16", compiled=True), 3)
    assert capsys.readouterr().err.count(f"the compiled step failed {cause}") == 1
    torch.testing.assert_close(logged, expected, rtol=1e-2, atol=1e-3)


def test_rounding_noise_in_an_untrained_cuda_model_is_no_reason_to_stop_compiling(sources):
    stepper, batches = build(sources, "pretrain dinov2 model.layerscale=1e-5", "cuda", "bf16", compiled=True)
    take_steps(stepper, batches, 1)
    assert stepper.compiled
