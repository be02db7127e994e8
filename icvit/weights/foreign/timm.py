"""A backbone's tensors as timm's VisionTransformer names them, and back."""

import torch

from icvit.models.config import ViTConfig
from icvit.weights.foreign.backbone import Tensors

SWIGLU = {"mlp.w12.": "mlp.fc1.", "mlp.w3.": "mlp.fc2."}


def to_their_names(ours: Tensors, vit: ViTConfig) -> Tensors:
    theirs = {_rename(name, SWIGLU): tensor for name, tensor in ours.items() if name != "mask_token"}
    if vit.registers:  # timm gives registers no position only if cls has none either
        theirs["reg_token"] = theirs.pop("register_tokens")
        theirs["cls_token"] = theirs["cls_token"] + theirs["pos_embed"][:, :1]
        theirs["pos_embed"] = theirs["pos_embed"][:, 1:].contiguous()
    return theirs


def to_our_names(theirs: Tensors, vit: ViTConfig) -> Tensors:
    """The mask token, which only pretraining uses, starts afresh."""
    names = {new: old for old, new in SWIGLU.items() if vit.swiglu}
    ours = {_rename(name, names): tensor for name, tensor in theirs.items()} | {"mask_token": torch.zeros(1, vit.width)}
    if {"reg_token", "pos_embed"} <= ours.keys():
        ours["register_tokens"] = ours.pop("reg_token")
        ours["pos_embed"] = torch.cat([torch.zeros(1, 1, vit.width), ours["pos_embed"]], dim=1)
    return ours


def _rename(name: str, parts: dict[str, str]) -> str:
    return next((name.replace(old, new) for old, new in parts.items() if old in name), name)
