import sys

import pytest
import textbook
import torch
import torch.nn.functional as F
from support import DEVICES, MICRO

from icvit.commands.train import pretrain
from icvit.errors import UserError
from icvit.models import cpu_attention
from icvit.models.kernels import attend, use_kernel


@pytest.mark.parametrize("keep", [True, False])
def test_chunked_attention_and_its_gradients_match_the_formula(monkeypatch, keep):
    monkeypatch.setattr(cpu_attention, "CHUNK_LOGITS", 100)  # chunks of two heads, and a last one of one
    inputs = [torch.randn(5, length, 4, dtype=torch.float64, requires_grad=True) for length in (6, 7, 7)]
    actual = cpu_attention.chunked_attention(inputs[0] / 2, *inputs[1:], keep)[0]
    expected = torch.stack([textbook.attention(*head, heads=1) for head in zip(*inputs, strict=True)])
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, upstream) for output in (actual, expected)))


@pytest.fixture(autouse=True)
def default_kernel_afterwards():
    yield
    use_kernel("auto", torch.device("cpu"))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 6e-2)])
@pytest.mark.parametrize(("length", "masked"), [(9, False), (9, True), (300, False)])
@pytest.mark.parametrize("kernel", ["auto", "products", "sums", "fused"])
@pytest.mark.parametrize("device", DEVICES)
def test_every_kernel_gives_the_same_attention_and_gradients(device, kernel, length, masked, dtype, tolerance):
    use_kernel(kernel, torch.device(device))
    inputs = torch.randn(3, 2, 3, length, 8, device=device).to(dtype).requires_grad_()
    visible = torch.arange(length, device=device).expand(2, 1, 1, -1) % 3 > 0 if masked else None
    outputs = attend(*inputs, visible).double(), F.scaled_dot_product_attention(*inputs.double(), visible)
    upstream = torch.randn_like(outputs[0])
    torch.testing.assert_close(*outputs, rtol=0, atol=tolerance)
    gradients = (torch.autograd.grad(output, inputs, upstream) for output in outputs)
    torch.testing.assert_close(*gradients, rtol=0, atol=tolerance)


def test_xformers_is_refused_where_it_cannot_run(data, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="attention=xformers needs a GPU"):
        use_kernel("xformers", torch.device("cpu"))
    monkeypatch.setitem(sys.modules, "xformers.ops", None)
    with pytest.raises(UserError, match="attention=xformers"):
        pretrain(*MICRO, "attention=xformers", data=data, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
