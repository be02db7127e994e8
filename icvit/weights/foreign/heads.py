"""The number of attention heads in a checkpoint file, which no tensor's shape tells."""

import re
from pathlib import Path

from icvit.errors import UserError
from icvit.weights.sidecar import read_json

HEAD_WIDTH = 64
KEYS = ("num_heads", "num_attention_heads", "heads")  # of timm, of transformers, and ours
# Width and depth of ViT-Ti, B, L and g, whose heads are 64 wide everywhere. ViT-S has 6 heads, or 12 in MoCo v3.
STANDARD = {(192, 12), (768, 12), (1024, 24), (1536, 40)}
# They are also that wide in all of DINO, DINOv2, iBOT, IC-ViT and ChannelViT, which these tensors and names show.
THEIR_TENSORS = re.compile(r"(^|\.)(masked_embed|channel_embed|last_layer)(\.|$)")
THEIR_FILES = re.compile(r"dino_deitsmall(8|16)_|dinov2_vits14_")


def count_heads(path: Path, names: list[str], given: int | None, width: int, depth: int) -> int:
    """As `given`, or else as a config beside the file states, or else as in the known architecture."""
    if given:
        return given
    for file in (path.with_suffix(".json"), path.with_name("config.json")):
        config = read_json(file) if file.is_file() else {}
        config |= config.get("model_args", {})
        fits = all(config.get(key, width) == width for key in ("embed_dim", "hidden_size"))
        if fits and (stated := next((config[key] for key in KEYS if isinstance(config.get(key), int)), None)):
            return int(stated)
    theirs = THEIR_FILES.match(path.name) or any(map(THEIR_TENSORS.search, names))
    if (width, depth) in STANDARD or (theirs and width % HEAD_WIDTH == 0):
        return width // HEAD_WIDTH
    raise UserError(
        f"{path} is {width} wide and does not say how many attention heads it has. With a wrong number its features "
        f'would be wrong. Write {{"num_heads": N}} to {path.with_suffix(".json")}.'
    )
