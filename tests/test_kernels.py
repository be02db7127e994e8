import pytest
import textbook
import torch

from icvit.models import cpu_attention
from icvit.models.kernels import attend


@pytest.mark.parametrize("keep", [True, False])
def test_chunked_attention_and_its_gradients_match_the_formula(monkeypatch, keep):
    monkeypatch.setattr(cpu_attention, "CHUNK_LOGITS", 100)  # chunks of two heads, and a last one of one
    inputs = [torch.randn(5, length, 4, dtype=torch.float64, requires_grad=True) for length in (6, 7, 7)]
    actual = cpu_attention.chunked_attention(inputs[0] / 2, *inputs[1:], keep)[0]
    expected = torch.stack([textbook.attention(*head, heads=1) for head in zip(*inputs, strict=True)])
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, upstream) for output in (actual, expected)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("length", [9, 300])
def test_every_kernel_gives_the_same_attention(length, dtype, tolerance):
    q, k, v = torch.randn(3, 2, 3, length, 8).to(dtype)
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double())
    torch.testing.assert_close(attend(q, k, v).double(), expected, rtol=0, atol=tolerance)
