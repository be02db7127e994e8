"""A backbone as a DINOv2 model of transformers."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from icvit.weights.foreign.huggingface import to_their_names
from icvit.weights.kinds import CONFIG, EXPORT_FILE
from icvit.weights.store import Weights

USAGE = """\
import torch, transformers

model = transformers.AutoModel.from_pretrained(FOLDER)
tokens = model(torch.from_numpy(planes)).last_hidden_state  # cls comes first"""


def write(weights: Weights, folder: Path) -> None:
    vit = weights.description.backbone
    # Their model always has LayerScale, which does nothing at 1.
    ones = {f"blocks.{block}.ls{n}.gamma": torch.ones(vit.width) for block in range(vit.depth) for n in (1, 2)}
    save_file(to_their_names(ones | weights.tensors), folder / EXPORT_FILE, {"format": "pt"})
    config = {
        "model_type": "dinov2_with_registers" if vit.registers else "dinov2",
        "architectures": ["Dinov2WithRegistersModel" if vit.registers else "Dinov2Model"],
        "hidden_size": vit.width,
        "num_hidden_layers": vit.depth,
        "num_attention_heads": vit.heads,
        "mlp_ratio": vit.mlp_ratio,
        "image_size": vit.image_size,
        "patch_size": vit.patch_size,
        "num_channels": vit.in_channels,
        "layer_norm_eps": vit.norm_eps,
        "qkv_bias": vit.qkv_bias,
        "hidden_act": "gelu",
        "use_swiglu_ffn": vit.swiglu,
        **({"num_register_tokens": vit.registers} if vit.registers else {}),
    }
    (folder / CONFIG).write_text(json.dumps(config, indent=1), encoding="utf-8")
