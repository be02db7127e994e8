"""The checkpoint files of DINO, DINOv2, iBOT, IC-ViT and ChannelViT."""

import re
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from icvit import tensorfile
from icvit.console import say
from icvit.errors import UserError, require
from icvit.weights.foreign.backbone import Imported, Tensors, as_backbone
from icvit.weights.foreign.heads import count_heads

CONTAINERS = ("teacher", "state_dict", "model_params", "model")  # where training files keep the model, best first
HEADS = ("head.", "classifier.", "pooler.")  # of the training objective, not of the backbone


def import_checkpoint(path: Path, heads: int | None) -> Imported:
    stored = read_tensors(path)
    tensors = {_plain_name(name): tensor for name, tensor in backbone_in(stored, "cls_token", path).items()}
    resize = "antialias" if "register_tokens" in tensors else "offset"
    return as_backbone(tensors, path.name, partial(count_heads, path, list(stored), heads), position_resize=resize)


def read_tensors(path: Path) -> Tensors:
    if path.suffix == ".safetensors":
        return tensorfile.read_tensors(path)
    content = _unpickle(path)
    require(isinstance(content, dict), f"{path} holds no named tensors. Save the model's state_dict(), not the model.")
    content = next((content[key] for key in CONTAINERS if isinstance(content.get(key), dict)), content)
    return {str(name): value for name, value in content.items() if isinstance(value, Tensor)}


def backbone_in(tensors: Tensors, anchor: str, path: Path) -> Tensors:
    """The tensors beside the one called `anchor`, without the prefix that they share. The others are named."""
    prefixes = [name.removesuffix(anchor) for name in tensors if f".{name}".endswith(f".{anchor}")]
    prefixes = [prefix for prefix in prefixes if "teacher" in prefix] or prefixes
    require(
        len(prefixes) == 1,
        f"{path} holds {len(prefixes)} tensors named {anchor}, where a ViT has one. "
        "icvit reads the checkpoints of DINO, DINOv2, iBOT, IC-ViT and ChannelViT.",
    )
    (prefix,) = prefixes
    heads = tuple(prefix + head for head in HEADS)
    used = {name for name in tensors if name.startswith(prefix) and not name.startswith(heads)}
    if unused := sorted({name.removeprefix(prefix).split(".")[0] for name in tensors.keys() - used}):
        say(f"Using the backbone in {path.name}, and not its {', '.join(unused)}.")
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name in used}


def _plain_name(name: str) -> str:
    """DINOv2 groups its blocks in chunks, and iBOT has its own name for the mask token."""
    return "mask_token" if name == "masked_embed" else re.sub(r"^blocks\.\d+\.(?=\d)", "blocks.", name)


class _Ignored:
    """Stands in for every class and function that a file names, so that none is imported or called."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def _unpickle(path: Path) -> Any:
    """Training files keep their settings as objects of argparse, NumPy or OmegaConf. Only the tensors are wanted."""
    try:
        zipped = zipfile.is_zipfile(path)
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else ["argparse.Namespace"]
        with torch.serialization.safe_globals([(_Ignored, name) for name in named]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(
            f"{path} is damaged, is no PyTorch checkpoint, or cannot be read without running code in it, which icvit "
            "never does. Copy it again, or save its tensors alone."
        ) from error
