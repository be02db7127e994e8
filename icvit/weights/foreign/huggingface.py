"""DINOv2 and ViT as transformers stores them, on the Hugging Face Hub or in a folder."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from icvit.errors import UserError, first_line, require
from icvit.weights.description import Description
from icvit.weights.foreign.backbone import Imported, Tensors, as_backbone
from icvit.weights.foreign.checkpoints import backbone_in, read_tensors
from icvit.weights.kinds import CONFIG, EXPORT_FILE, kind_of
from icvit.weights.sidecar import SIDECAR, read_json, read_sidecar

TENSOR_FILES = (EXPORT_FILE, "pytorch_model.bin")
PROCESSOR = "preprocessor_config.json"
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # mean and deviation
POSITION_RESIZE = {"dinov2": "exact", "dinov2_with_registers": "antialias", "vit": "exact"}  # by model_type

# Their names for ours, on disk: outside the blocks, and within one.
STEM = {
    "embeddings.cls_token": "cls_token",
    "embeddings.mask_token": "mask_token",
    "embeddings.register_tokens": "register_tokens",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection.": "patch_embed.proj.",
    "layernorm.": "norm.",
}
BLOCK = {
    "attention.output.dense.": "attn.proj.",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "mlp.weights_in.": "mlp.w12.",
    "mlp.weights_out.": "mlp.w3.",
}
VIT_BLOCK = {
    "layernorm_before.": "norm1.",
    "layernorm_after.": "norm2.",
    "intermediate.dense.": "mlp.fc1.",
    "output.dense.": "mlp.fc2.",
}
QKV = [f"attention.attention.{part}." for part in ("query", "key", "value")]


def download(address: str) -> Path:
    """The folder of `hf:owner/name` or `hf:owner/name@revision`, in the Hub's own cache."""
    from huggingface_hub import snapshot_download

    repository, _, revision = address.removeprefix("hf:").partition("@")
    try:
        for file in TENSOR_FILES:
            wanted = [CONFIG, PROCESSOR, SIDECAR, file]
            folder = Path(snapshot_download(repository, revision=revision or None, allow_patterns=wanted))
            if (folder / file).is_file():
                break
    except Exception as error:  # the Hub's client passes on those of its HTTP library
        raise UserError(
            f"Could not fetch {address}: {first_line(error)} "
            "Check the name and the network, or download the model and give its folder."
        ) from error
    return folder


def library_of(place: Path) -> str | None:
    """`timm` or `transformers`, for a folder with a model that icvit's own ViT cannot run."""
    if not (place / CONFIG).is_file() or kind_of(place) in ("run", "icvit") or read_sidecar(place):
        return None
    config = read_json(place / CONFIG)
    if "model_type" not in config:
        return "timm" if "architecture" in config else None
    plain = config["model_type"] in POSITION_RESIZE and config.get("hidden_act", "gelu") == "gelu"
    in_one_file = any((place / name).is_file() for name in TENSOR_FILES)  # of a sharded model, `download` gets none
    return None if plain and in_one_file else "transformers"


def colour_kernel(folder: Path) -> torch.Tensor | None:
    """The patch embedding before its colours are summed, if it has three."""
    file = next(folder / name for name in TENSOR_FILES if (folder / name).is_file())
    kernel = next(tensor for name, tensor in read_tensors(file).items() if name.endswith("projection.weight"))
    return kernel.float() if kernel.shape[1] == 3 else None


def pixel_statistics(folder: Path) -> tuple[Sequence[float], Sequence[float]]:
    """The mean and deviation of red, green and blue, from 0 to 1."""
    stated = read_json(folder / PROCESSOR) if (folder / PROCESSOR).is_file() else {}
    if not stated.get("do_normalize", True):
        return [0] * 3, [1] * 3
    mean, std = (stated.get(key) or usual for key, usual in zip(("image_mean", "image_std"), IMAGENET, strict=True))
    return np.broadcast_to(mean, 3).tolist(), np.broadcast_to(std, 3).tolist()


def import_folder(folder: Path, origin: str) -> Imported:
    config = read_json(folder / CONFIG)
    kind, activation = str(config.get("model_type")), config.get("hidden_act", "gelu")
    require(
        kind in POSITION_RESIZE,
        f"{origin} has the model_type {kind}, and icvit reads those named {', '.join(POSITION_RESIZE)}. "
        "`icvit eval` and `icvit embed` take any backbone.",
    )
    require(activation == "gelu", f"{origin} has the activation {activation}, and icvit's ViT has only gelu.")
    files = [folder / name for name in TENSOR_FILES if (folder / name).is_file()]
    require(files, f"{origin} has no {' or '.join(TENSOR_FILES)}. Save it with save_pretrained, in one file.")
    description, tensors = as_backbone(
        _to_our_names(backbone_in(read_tensors(files[0]), "embeddings.cls_token", files[0])),
        origin,
        heads=lambda *_: config.get("num_attention_heads", 12),  # these defaults are those of transformers
        norm_eps=config.get("layer_norm_eps", 1e-12 if kind == "vit" else 1e-6),
        position_resize=POSITION_RESIZE[str(kind)],
    )
    if sidecar := read_sidecar(folder):  # exported by icvit, with its channels and statistics
        original = Description.from_json(sidecar["description"])
        require(original.backbone.in_channels == 1, f"{origin} is an early-fusion ViT. Give its run instead.")
        backbone = replace(description.backbone, position_resize=original.backbone.position_resize)
        description = replace(original, backbone=backbone)
    return Imported(description, tensors)


def _to_our_names(theirs: Tensors) -> Tensors:
    ours = {_rename(name, "encoder.layer.", "blocks.", STEM, BLOCK | VIT_BLOCK): t for name, t in theirs.items()}
    for query in [name for name in ours if QKV[0] in name]:
        names = [query.replace(QKV[0], part) for part in QKV]
        if all(name in ours for name in names):
            ours[query.replace(QKV[0], "attn.qkv.")] = torch.cat([ours.pop(name) for name in names])
    return ours


def to_their_names(ours: Tensors) -> Tensors:
    """As Dinov2Model has them."""
    stem, block = ({ours: theirs for theirs, ours in table.items()} for table in (STEM, BLOCK))
    theirs = {_rename(name, "blocks.", "encoder.layer.", stem, block): tensor for name, tensor in ours.items()}
    for fused in [name for name in theirs if "attn.qkv." in name]:
        for part, rows in zip(QKV, theirs.pop(fused).chunk(3), strict=True):
            theirs[fused.replace("attn.qkv.", part)] = rows.clone()
    return theirs


def _rename(name: str, old_blocks: str, new_blocks: str, stem: dict[str, str], block: dict[str, str]) -> str:
    inside = re.fullmatch(re.escape(old_blocks) + r"(\d+\.)(.*)", name)
    start, rest, table = (new_blocks + inside[1], inside[2], block) if inside else ("", name, stem)
    return start + next((new + rest.removeprefix(old) for old, new in table.items() if rest.startswith(old)), rest)
