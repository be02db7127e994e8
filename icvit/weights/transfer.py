"""Starting a finetuned model from a backbone."""

from icvit.console import say
from icvit.errors import require
from icvit.models.channel_vit import ChannelViT
from icvit.weights.description import Description
from icvit.weights.store import Weights
from icvit.weights.strict import load_strictly

PATCH_EMBED = "backbone.patch_embed."


def load_into_channel_vit(model: ChannelViT, start: Weights, target: Description) -> list[str]:
    """Load every tensor of the backbone, tell the user what is new, and return those names."""
    backbone = start.backbone().resized(target.backbone.image_size, "model.image_size")
    tensors = {f"backbone.{name}": tensor for name, tensor in backbone.tensors.items()}
    fusion, fused = model.config.encoder.fusion, backbone.description.backbone.in_channels > 1
    if fused:
        theirs, ours = (description.sources[0].channel_names for description in (start.description, target))
        require(
            fusion == "early" and theirs == ours,
            f"{start.address} is an early-fusion ViT of the channels {', '.join(theirs)}. "
            "It can only be finetuned with the preset early-fusion, on those channels.",
        )
    replaces_patch_embed = fusion != "none" and not fused
    if replaces_patch_embed:
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(PATCH_EMBED)}

    def may_be_new(name: str) -> bool:
        is_own = not name.startswith("backbone.") or name.endswith(".alpha")
        return is_own or (replaces_patch_embed and name.startswith(PATCH_EMBED))

    new = load_strictly(model, tensors, start.address, may_be_new)
    unused = " Its patch embedding is not used." if replaces_patch_embed else ""
    say(f"Loaded {len(tensors)} tensors from {start.address}.{unused} New: {', '.join(new)}.")
    return new
