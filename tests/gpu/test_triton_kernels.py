"""The Triton kernels against plain torch in float64: on a GPU, or on the CPU in Triton's interpreter."""

import os

import pytest
import torch
import torch.nn.functional as F

from icvit.models import fused_layers
from icvit.models.fused_layers import Paths, Residual

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.skipif(
    DEVICE == "cpu" and not os.environ.get("TRITON_INTERPRET"), reason="needs a GPU, or TRITON_INTERPRET=1"
)


@pytest.fixture
def real_tiles(monkeypatch):
    """Several tiles and programs, of which the last are not full."""
    monkeypatch.setattr(fused_layers, "TILE_VALUES", 2048)
    monkeypatch.setattr(fused_layers, "TILE_COLUMNS", 128)


def assert_same_with_gradients(fast, plain, *shapes):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    on_gpu = [tensor.detach().float().to(DEVICE).requires_grad_() for tensor in inputs]
    expected, actual = plain(*inputs), fast(*on_gpu)
    upstream = [torch.randn_like(output) for output in expected]
    expected = (*expected, *torch.autograd.grad(expected, inputs, upstream))
    actual = (*actual, *torch.autograd.grad(actual, on_gpu, [each.float().to(DEVICE) for each in upstream]))
    torch.testing.assert_close([each.double().cpu() for each in actual], list(expected), rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("drop", ["none", "indices", "factors"])
def test_cuda_sum_and_layer_norm(real_tiles, drop):
    before, after = ([0, 2, 3], [1, 2, 3, 4]) if drop == "indices" else (range(5), range(5))
    factors = torch.tensor([2, 0, 2, 2, 0.0]) if drop == "factors" else torch.ones(5)

    def paths(images):
        slots = torch.tensor([images.index(image) if image in images else -1 for image in range(5)]).to(DEVICE)
        return (
            Paths(slots, len(images))
            if drop == "indices"
            else Paths(factors=factors.to(DEVICE) if drop != "none" else None)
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
