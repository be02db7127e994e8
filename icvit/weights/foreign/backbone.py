"""From a ViT's tensors under DINO's names to one of our backbones."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from icvit.console import say
from icvit.errors import require
from icvit.models.config import ViTConfig
from icvit.weights.description import Description

Tensors = dict[str, Tensor]

KERNEL, BIAS = "patch_embed.proj.weight", "patch_embed.proj.bias"


class Imported(NamedTuple):
    description: Description
    tensors: Tensors


def as_backbone(tensors: Tensors, origin: str, heads: Callable[[int, int], int], **known: Any) -> Imported:
    """`known` holds the settings that shapes do not tell, and `heads` gives their number for a width and a depth.

    Unknown tensors stay in, for the strict load to name.
    """
    missing = [name for name in ("cls_token", "pos_embed", KERNEL, BIAS) if name not in tensors]
    require(not missing, f"{origin} is not a ViT that icvit can read: it has no {', '.join(missing)}.")
    tensors = {name: tensor.detach().float().contiguous() for name, tensor in tensors.items()}
    tensors[KERNEL] = _one_channel_kernel(tensors[KERNEL], origin)
    width = len(tensors[KERNEL])
    _fold_channel_embeddings(tensors, origin)
    tensors["mask_token"] = tensors.get("mask_token", torch.zeros(width)).reshape(1, -1)
    shape = _shape(tensors, origin)
    config = ViTConfig(**shape | known, heads=heads(width, shape["depth"]))
    return Imported(Description(config, recipe={"job": "import", "start": origin}), tensors)


def _one_channel_kernel(kernel: Tensor, origin: str) -> Tensor:
    """The sum of RGB kernels sees a plane as the original sees that plane copied to all three colours."""
    kernel = kernel.squeeze(2) if kernel.ndim == 5 else kernel  # ChannelViT's is a 3-D convolution
    require(
        kernel.ndim == 4 and kernel.shape[1] in (1, 3),
        f"{origin} has a patch kernel of shape {tuple(kernel.shape)}. Only grey and RGB models can be imported.",
    )
    return kernel.sum(dim=1, keepdim=True)


def _fold_channel_embeddings(tensors: Tensors, origin: str) -> None:
    """The file does not name its channels, so every channel is given their mean embedding."""
    if "patch_embed.channel_embed.weight" in tensors:
        table = tensors.pop("patch_embed.channel_embed.weight")  # (C, D)
    elif "patch_embed.channel_embed" in tensors:
        table = tensors.pop("patch_embed.channel_embed").flatten(2)[0].T  # from (1, D, C, 1, 1)
    else:
        return
    tensors[BIAS] = tensors[BIAS] + table.mean(dim=0)
    say(f"{origin} has embeddings for {len(table)} unnamed channels. Their mean is used for every channel.")


def _shape(tensors: Tensors, origin: str) -> dict[str, Any]:
    width, _, _, patch_size = tensors[KERNEL].shape
    patches = tensors["pos_embed"].numel() // width - 1
    side = round(abs(patches) ** 0.5)
    require(side**2 == patches, f"{origin} has positions for cls and {patches} patches, which is no square grid.")
    hidden = len(tensors.get("blocks.0.mlp.fc1.weight", ())) or 4 * width
    return {
        "width": width,
        "depth": len({found[1] for name in tensors if (found := re.match(r"blocks\.(\d+)\.", name))}),
        "patch_size": patch_size,
        "image_size": side * patch_size,
        "mlp_ratio": round(hidden / width),
        "qkv_bias": "blocks.0.attn.qkv.bias" in tensors,
        "swiglu": "blocks.0.mlp.w12.weight" in tensors,
        "layerscale": 1.0 if "blocks.0.ls1.gamma" in tensors else None,
        "registers": tensors["register_tokens"].numel() // width if "register_tokens" in tensors else 0,
    }
