"""The settings of `icvit finetune`. The defaults are ChannelViT: an MC-ViT with hierarchical channel sampling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from icvit.data.augment.distortions import DistortConfig
from icvit.data.augment.mixing import MixConfig
from icvit.data.augment.views import AugmentConfig
from icvit.data.shards import Source
from icvit.errors import require
from icvit.methods.adaptive import Values, warmup
from icvit.methods.config import MethodConfig
from icvit.models.channel_vit import ChannelViTConfig
from icvit.models.lora import LoraConfig
from icvit.ranges import Areas, BelowOne, Count, Interval, NonNegative, Positive, Share
from icvit.targets.base import Target, choose_target
from icvit.training.config import OptimizerConfig
from icvit.training.footprint import Footprint

MAX_VALIDATIONS = 100

LEAST_FINETUNING_STEPS = 2_500  # a few hundred images are far from learned after the default epochs
LEAST_MIXED_PASSES = 75  # over the train rows; mixing slows learning, and pays only where rows get learned by heart


@dataclass
class SamplingConfig:
    # hcs: a uniform count of channels, then a uniform subset. dcs: as many, preferring unlike channels.
    kind: Literal["none", "hcs", "dcs"] = "hcs"
    temperature: Positive = 0.1  # of dcs; a large one gives hcs


@dataclass
class MaskingConfig:
    """ChaMAEViT's dynamic channel-patch masking. A step hides patches, or whole channels, or else both."""

    enabled: bool = False  # hide part of each training image from the encoder
    patch_chance: float = 0.5  # that a step hides only patches
    channel_chance: float = 0.5  # that it hides only whole channels
    ratio: BelowOne = 0.75  # of a channel's patches are hidden
    shared: bool = False  # all channels of an image hide the same positions

    def __post_init__(self) -> None:
        require(
            min(self.patch_chance, self.channel_chance) >= 0 and self.patch_chance + self.channel_chance <= 1,
            "masking.patch_chance and masking.channel_chance cannot be negative, or add up to more than 1.",
        )


@dataclass
class ViewConfig(AugmentConfig):
    """By default: flips and quarter turns of the image, at the scale and intensity that evaluation sees."""

    area: Areas = (1.0, 1.0)  # in a crop; smaller ones blur texture and hide an object's size
    area_of: Literal["square", "image"] = "square"  # with data.fit=crop: the largest square, or the whole image
    aspect: Interval = (1.0, 1.0)
    blur: Share = 0.0  # chance
    jitter: Share = 0.0


@dataclass
class LossConfig:
    task: Positive = 1.0  # these four weigh the terms of the loss
    reconstruction: NonNegative = 0.0  # needs masking
    token_diversity: NonNegative = 0.0  # DiChaViT's TDL, which pushes patch tokens apart
    channel_diversity: NonNegative = 0.0  # DiChaViT's CDL, which draws channel embeddings to their anchors
    fourier_share: Share = 0.01  # of the reconstruction loss
    token_pairs: tuple[float, float] = (0.5, 2.0)  # weights of pairs from one channel, and from two
    anchor_temperature: Positive = 0.07  # of channel_diversity
    anchors: Literal["sampled", "all"] = "sampled"  # the channels whose anchors compete
    sources: Literal["mean", "sum"] = "mean"  # one mean over the batch, or the sum of each source's mean
    balance: bool = False  # weigh classes by the inverse of their frequency
    label_smoothing: Share = 0.0  # the share of a target that is spread over all classes


def _optimizer() -> OptimizerConfig:
    return OptimizerConfig(
        base_lr=4e-4,
        base_batch=32,
        weight_decay=(0.1, 0.1),
        layer_decay=1.0,
        patch_lr=1.0,
        clip=1.0,
        clip_each="model",
    )


@dataclass
class FinetuneConfig(ChannelViTConfig, MethodConfig):
    section = "finetune"

    method: str = "supervised"
    epochs: NonNegative | None = 50  # unless this or steps is given, adapt makes it at least 2,500 steps
    batch_size: Count = 32
    optimizer: OptimizerConfig = field(default_factory=_optimizer)
    drop_path: BelowOne = 0.1  # in the last block; it rises from 0
    freeze_backbone: bool = False  # train only what the weights did not bring
    lora: LoraConfig = field(default_factory=LoraConfig)
    keep: Literal["best", "last"] = "best"  # the checkpoint used for export: the one with the best validation score
    best_by: Literal["accuracy", "macro_f1"] = "accuracy"  # for one class an image; other targets have their own
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    masking: MaskingConfig = field(default_factory=MaskingConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    augment: ViewConfig = field(default_factory=ViewConfig)
    distort: DistortConfig = field(default_factory=DistortConfig)
    mix: MixConfig = field(default_factory=MixConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        loss, pooling = self.loss, self.pooling
        require(self.masking.enabled or not loss.reconstruction, "loss.reconstruction needs masking.enabled=true.")
        require(
            self.keep == "last" or self.eval_every != 0, "keep=best needs validation. With eval_every=0, use keep=last."
        )
        per_channel = self.masking.enabled or self.sampling.kind == "dcs" or pooling.kind == "dag"
        require(
            self.encoder.fusion == "none" or not (per_channel or loss.token_diversity or loss.channel_diversity),
            f"encoder.fusion={self.encoder.fusion} has no tokens per channel, which masking, DCS, DAG and the "
            "diversity losses need. Use the baseline's preset alone.",
        )
        require(
            self.encoder.dsa or (pooling.kind, pooling.within) != ("dag", "cls"),
            "pooling.within=cls needs a cls token per channel, which only encoder.dsa=true gives.",
        )

    def resolve(self, train_rows: int) -> None:
        self.model.grid(self.model.image_size, "model.image_size")
        each_epoch = self.eval_every is None
        super().resolve(train_rows)
        if each_epoch:
            self.eval_every = math.ceil(max(train_rows / self.batch_size, (self.steps or 0) / MAX_VALIDATIONS))
        if self.encoder.dsa:
            self.encoder.layers = self.encoder.crossing_layers(self.model.depth)

    @property
    def chooses_levels(self) -> bool:
        """Brightness is the label in some sets and a field's gain in others. Validation accuracy tells which."""
        return self.keep == "best" and self.data.normalize == "levels" and not self.classifier.target

    def target(self) -> Target:
        return choose_target(self.classifier.target, self.classifier.multi_label)

    def architecture(self) -> ChannelViTConfig:
        return ChannelViTConfig(self.encoder, self.pooling, self.classifier)

    def footprint(self, sources: Sequence[Source]) -> Footprint:
        """Of a step that samples all channels."""
        model, channels = self.model, max(len(source.channel_names) for source in sources)
        planes, patches = channels if self.encoder.fusion == "none" else 1, (model.image_size // model.patch_size) ** 2
        lengths = [1 + patches] * planes if self.encoder.dsa else [1 + planes * patches]
        return Footprint(model, model.weights(), lengths, channels * model.image_size**2)

    def flop_per_image(self, channels: float) -> float:
        """Roughly, forward and backward."""
        patches = (self.model.image_size // self.model.patch_size) ** 2
        channels = (
            1 if self.encoder.fusion != "none" else channels if self.sampling.kind == "none" else (channels + 1) / 2
        )
        return 3 * (
            channels * self.model.flop(patches) if self.encoder.dsa else self.model.flop(int(channels * patches))
        )


def adaptive_defaults(config: FinetuneConfig, rows: int, pretrained: bool) -> Values:
    passes = (config.steps or 0) * config.batch_size / rows
    return {
        "mix.strength": 0.3 if passes >= LEAST_MIXED_PASSES else 0.0,
        "optimizer.base_lr": round(float(np.interp(config.model.width, [128, 384], [3e-3, 4e-4])), 5),
        "optimizer.layer_decay": 0.9 if pretrained else 1.0,
        "optimizer.warmup": warmup(max(1, config.steps or 0)),
    }
