"""A block's linear layers, with what follows each. Run eagerly on a CPU, this saves passes over memory."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icvit.hardware import cpu_has_bf16, matmul_dtype


def linear(layer: nn.Linear, tokens: Tensor, gain: Tensor | None = None, gelu: bool = False) -> Tensor:
    """`layer(tokens)`, then either a `gain` for each output (LayerScale) or a GELU."""
    weight, bias, gain = folded(layer, tokens, gain)
    if _is_eager_bf16(tokens) and not torch.is_grad_enabled():  # oneDNN adds the bias and the GELU within the product
        operands = (part if part is None else part.bfloat16() for part in (tokens, weight, bias))
        return torch.ops.mkldnn._linear_pointwise(*operands, "gelu" if gelu else "none", [], "none")
    outputs = F.linear(tokens, weight, bias)
    return F.gelu(outputs) if gelu else outputs if gain is None else outputs * gain


def folded(layer: nn.Linear, tokens: Tensor, gain: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The weight, the bias, and the gain that is left to apply. In fp16, weights times a gain of 1e-5 would vanish."""
    if gain is not None and _is_eager_bf16(tokens):
        return *scaled(layer, gain), None
    return layer.weight, layer.bias, gain


def scaled(layer: nn.Module, gain: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weight and bias of `gain * layer(x)`."""
    assert isinstance(layer, nn.Linear)
    return (layer.weight, layer.bias) if gain is None else (layer.weight * gain[:, None], layer.bias * gain)


def after_norm(norm: nn.LayerNorm, layer: nn.Module) -> tuple[Tensor, Tensor]:
    """The weight and bias of `layer(norm.weight * x + norm.bias)`."""
    assert isinstance(layer, nn.Linear)
    shift = (layer.weight * norm.bias).sum(dim=1)  # autocast would round a matrix product
    return layer.weight * norm.weight, shift if layer.bias is None else shift + layer.bias


def _is_eager_bf16(tokens: Tensor) -> bool:
    on_cpu = not torch.compiler.is_compiling() and tokens.is_cpu
    return on_cpu and cpu_has_bf16() and matmul_dtype(tokens) == torch.bfloat16
