"""A frozen encoder that is shown the student's planes."""

import torch
from torch import Tensor

from icvit.data.images import Inputs
from icvit.data.shards import Source
from icvit.errors import require
from icvit.inference.config import EmbedConfig
from icvit.inference.encoders.base import Encoder
from icvit.inference.opening import NamedEncoder
from icvit.methods.distill.config import DistillConfig

AS_GREY_PLANES = ("input.rgb=false", "stats=per-image", "features.levels=false")  # the loader scales them


def load_teacher(config: DistillConfig) -> NamedEncoder:
    require(config.teacher, "method=distill needs a teacher, such as teacher=hf:facebook/dinov2-small or teacher=RUN.")
    named = NamedEncoder(config.teacher)
    unused = [pair for pair in named.settings if not pair.startswith(("input.size", "model."))]
    require(
        not unused,
        f"A teacher sees the student's planes, so only its input.size can be set. Remove {','.join(unused)}.",
    )
    named.load()
    return named


def open_teacher(named: NamedEncoder, config: DistillConfig, source: Source, device: torch.device) -> Encoder:
    """Any source serves, as only the encoder's network is used."""
    if named.weights:
        fused = named.weights.description.backbone.in_channels > 1
        require(not fused, f"{named.address} fuses its channels, and cannot teach on one. Choose another teacher.")
        named.weights = named.weights.backbone()
    settings = named.configure(
        EmbedConfig, [*AS_GREY_PLANES, f"precision={config.precision}", f"attention={config.attention}"]
    )
    return named.open(source, source.channel_names[:1], settings, device, True, config.model.image_size).in_windows()


@torch.no_grad()
def patch_features(teacher: Encoder, planes: Tensor) -> Tensor:
    """(B, 1, size, size) -> (B, rows, columns, F)."""
    return teacher.grid_features(Inputs(planes, planes.new_zeros(len(planes), 1, 0)))
