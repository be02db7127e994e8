"""A backbone as a VisionTransformer of timm."""

import json
from pathlib import Path

from safetensors.torch import save_file

from icvit.errors import require
from icvit.weights.foreign.timm import to_their_names
from icvit.weights.kinds import CONFIG, EXPORT_FILE
from icvit.weights.store import Weights

USAGE = """\
import timm, torch

model = timm.create_model(f"local-dir:{FOLDER}", pretrained=True).eval()
tokens = model.forward_features(torch.from_numpy(planes))  # cls comes first"""

NORM_EPS = 1e-6  # timm's, which its config.json cannot change


def write(weights: Weights, folder: Path) -> None:
    vit = weights.description.backbone
    require(
        vit.norm_eps == NORM_EPS,
        f"timm would load this model with a LayerNorm epsilon of {NORM_EPS}, where it has {vit.norm_eps}. "
        "Use --format transformers or onnx.",
    )
    tensors = to_their_names(weights.tensors, vit)
    save_file(tensors, folder / EXPORT_FILE, {"format": "pt"})
    config = {
        "architecture": "vit_giant_patch14_dinov2" if vit.swiglu else "vit_small_patch16_224",  # for its kind of MLP
        "num_classes": 0,
        "model_args": {
            "img_size": vit.image_size,
            "patch_size": vit.patch_size,
            "in_chans": vit.in_channels,
            "embed_dim": vit.width,
            "depth": vit.depth,
            "num_heads": vit.heads,
            "mlp_ratio": (len(tensors["blocks.0.mlp.fc1.weight"]) + 0.5) / vit.width,  # timm rounds the product down
            "qkv_bias": vit.qkv_bias,
            "init_values": None if vit.layerscale is None else 1.0,
            "reg_tokens": vit.registers,
            "no_embed_class": bool(vit.registers),
        },
        "pretrained_cfg": {
            "input_size": [vit.in_channels, vit.image_size, vit.image_size],
            "fixed_input_size": True,
            "mean": [0.0] * vit.in_channels,
            "std": [1.0] * vit.in_channels,
            "crop_pct": 1.0,
            "interpolation": "bicubic",
            "num_classes": 0,
            "classifier": "head",
        },
    }
    (folder / CONFIG).write_text(json.dumps(config, indent=1), encoding="utf-8")
