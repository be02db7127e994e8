"""A frozen encoder that is shown the student's planes."""

import torch
from torch import Tensor

from icvit.data.images import Inputs
from icvit.data.shards import Source
from icvit.errors import require
from icvit.inference.config import EmbedConfig
from icvit.inference.encoders.base import Encoder
from icvit.inference.opening import RANDOM, NamedEncoder
from icvit.methods.distill.config import DistillConfig

AS_GREY_PLANES = ("input.rgb=false", "stats=per-image", "features.levels=false")  # the loader scales them


def load_teacher(config: DistillConfig) -> NamedEncoder:
    require(config.teacher, "method=distill needs a teacher, such as teacher=hf:facebook/dinov2-small or teacher=RUN.")
    named = NamedEncoder(config.teacher)
    usable = ("input.size", "model.") if named.address == RANDOM else ("input.size",)
    unused = [pair for pair in named.settings if not pair.startswith(usable)]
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
    # The trainer chooses the attention kernel for both. Here a launch's check, which has no GPU, would refuse it.
    settings = named.configure(EmbedConfig, [*AS_GREY_PLANES, f"precision={config.precision}"])
    teacher = named.open(source, source.channel_names[:1], settings, device, True, config.model.image_size).in_windows()
    require(
        settings.input.size in (None, teacher.size),
        f"As a teacher, {named.address} always runs at {teacher.size} px. Remove its input.size.",
    )
    return teacher


@torch.no_grad()
def patch_features(teacher: Encoder, planes: Tensor) -> Tensor:
    """(B, 1, size, size) -> (B, rows, columns, F)."""
    return teacher.grid_features(Inputs(planes, planes.new_zeros(len(planes), 1, 0)))
