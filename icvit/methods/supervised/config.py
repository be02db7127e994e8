"""The settings of `icvit finetune`. The defaults are ChannelViT: an MC-ViT with hierarchical channel sampling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from icvit.data.augment.distortions import DistortConfig
from icvit.data.augment.mixing import MixConfig
from icvit.data.loader import DataConfig
from icvit.data.shards import Source
from icvit.errors import require
from icvit.methods.supervised.batches import MaskingConfig, SamplingConfig, ViewConfig
from icvit.models.channel_vit import ChannelViTConfig
from icvit.models.config import ViTConfig
from icvit.training.config import OptimizerConfig, TrainingConfig
from icvit.training.footprint import Footprint

MAX_VALIDATIONS = 100


@dataclass
class LossConfig:
    task: float = 1.0  # these four weigh the terms of the loss
    reconstruction: float = 0.0  # needs masking
    token_diversity: float = 0.0  # DiChaViT's TDL, which pushes patch tokens apart
    channel_diversity: float = 0.0  # DiChaViT's CDL, which draws channel embeddings to their anchors
    fourier_share: float = 0.01  # of the reconstruction loss
    token_pairs: tuple[float, float] = (0.5, 2.0)  # weights of pairs from one channel, and from two
    anchor_temperature: float = 0.07  # of channel_diversity
    anchors: Literal["sampled", "all"] = "sampled"  # the channels whose anchors compete
    sources: Literal["mean", "sum"] = "mean"  # one mean over the batch, or the sum of each source's mean
    balance: bool = False  # weigh classes by the inverse of their frequency
    label_smoothing: float = 0.0  # the share of a target that is spread over all classes

    def __post_init__(self) -> None:
        require(self.task > 0, f"loss.task must be above 0, got {self.task}.")
        for key in ("reconstruction", "token_diversity", "channel_diversity"):
            require(getattr(self, key) >= 0, f"loss.{key} cannot be negative, got {getattr(self, key)}.")
        for key in ("fourier_share", "label_smoothing"):
            require(0 <= getattr(self, key) <= 1, f"loss.{key} must be from 0 to 1, got {getattr(self, key)}.")
        require(self.anchor_temperature > 0, "loss.anchor_temperature must be above 0.")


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
class FinetuneConfig(ChannelViTConfig, TrainingConfig):
    section = "finetune"

    epochs: float | None = 50  # unless this or steps is given, adapt makes it at least 2,500 steps
    batch_size: int = 32
    optimizer: OptimizerConfig = field(default_factory=_optimizer)
    model: ViTConfig = field(default_factory=ViTConfig)
    drop_path: float = 0.1  # in the last block; it rises from 0
    freeze_backbone: bool = False  # train only what the weights did not bring
    keep: Literal["best", "last"] = "best"  # the weights that a run stands for: those of its best validation score
    best_by: Literal["accuracy", "macro_f1"] = "accuracy"  # with several labels an image: mean average precision
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    masking: MaskingConfig = field(default_factory=MaskingConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    data: DataConfig = field(default_factory=DataConfig)
    augment: ViewConfig = field(default_factory=ViewConfig)
    distort: DistortConfig = field(default_factory=DistortConfig)
    mix: MixConfig = field(default_factory=MixConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        loss, pooling = self.loss, self.pooling
        require(0 <= self.drop_path < 1, f"drop_path must be at least 0 and below 1, got {self.drop_path}.")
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
