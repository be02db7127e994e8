"""LoRA (Hu et al., arXiv 2106.09685): the blocks' matrices stay as they are, and each learns a low-rank update."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from icvit.ranges import Natural


@dataclass
class LoraConfig:
    rank: Natural = 0  # of each matrix's update, such as 8; 0 trains the matrices themselves


class LowRankLinear(nn.Linear):
    """`weight` is the merged matrix, because the blocks read it directly and fold other layers into it."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.lora_base, self.bias = layer.weight, layer.bias
        self.lora_down = nn.Parameter(torch.randn(rank, layer.in_features) / layer.in_features**0.5)
        self.lora_up = nn.Parameter(torch.zeros(layer.out_features, rank))

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        with torch.autocast(self.lora_base.device.type, enabled=False):
            return torch.addmm(self.lora_base, self.lora_up, self.lora_down)


def add_adapters(blocks: nn.Module, config: LoraConfig) -> None:
    for name, layer in list(blocks.named_modules()):
        if config.rank and isinstance(layer, nn.Linear):
            blocks.set_submodule(name, LowRankLinear(layer, config.rank))


def merged(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A checkpoint's tensors as those of a model without adapters."""
    plain = {name: tensor for name, tensor in tensors.items() if ".lora_" not in name}
    for layer in (name.removesuffix("lora_base") for name in tensors if name.endswith(".lora_base")):
        plain[f"{layer}weight"] = torch.addmm(*(tensors[f"{layer}lora_{part}"] for part in ("base", "up", "down")))
    return plain
