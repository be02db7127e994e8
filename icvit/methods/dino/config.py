"""The settings of `icvit pretrain`. The defaults are DINOv2 on a ViT-S/16."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from icvit.data.augment.views import AugmentConfig
from icvit.data.loader import DataConfig
from icvit.data.shards import Source
from icvit.errors import require
from icvit.methods.dino.batches import GLOBAL_CROPS, ChannelConfig, CropConfig
from icvit.methods.dino.heads import HeadConfig
from icvit.methods.dino.masks import MaskConfig
from icvit.models.config import ViTConfig
from icvit.training.config import TrainingConfig
from icvit.training.footprint import Footprint


@dataclass
class LossConfig:
    cls: float = 1.0  # these three weigh the terms of the loss
    patch: float = 1.0  # 0 also turns masking off
    koleo: float = 0.1  # spreads the cls tokens of a group apart
    targets: Literal["sinkhorn", "centering"] = "sinkhorn"  # how the teacher is kept from favouring a few prototypes
    centre_momentum: float = 0.9  # of the running mean that centering subtracts
    student_temperature: float = 0.1  # divides the student's logits

    def __post_init__(self) -> None:
        require(min(self.cls, self.patch, self.koleo) >= 0, "loss.cls, loss.patch and loss.koleo cannot be negative.")
        require(0 <= self.centre_momentum <= 1, f"loss.centre_momentum must be in 0 to 1, got {self.centre_momentum}.")
        require(self.student_temperature > 0, "loss.student_temperature must be above 0.")


@dataclass
class TeacherConfig:
    momentum: tuple[float, float] = (0.992, 1.0)  # at the start and at the end
    temperature: tuple[float, float] = (0.04, 0.07)  # before and after its warm-up
    temperature_warmup: float = 0.3  # share of the run

    def __post_init__(self) -> None:
        require(
            all(0 <= value <= 1 for value in self.momentum), f"teacher.momentum must be in 0 to 1: {self.momentum}."
        )
        require(min(self.temperature) > 0, f"teacher.temperature must be above 0, got {self.temperature}.")
        require(0 <= self.temperature_warmup <= 1, "teacher.temperature_warmup is a share of the run, from 0 to 1.")


@dataclass
class PretrainConfig(TrainingConfig):
    section = "pretrain"

    model: ViTConfig = field(default_factory=ViTConfig)
    drop_path: float = 0.1  # the chance that an image skips a branch of a student's block
    drop_path_uniform: bool = True  # the same rate in every block, or rising from 0 to the rate
    head: HeadConfig = field(default_factory=HeadConfig)
    head_warmup: float | None = None  # share of the run that trains only the new heads; null is 0.1 with --weights
    loss: LossConfig = field(default_factory=LossConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    data: DataConfig = field(default_factory=DataConfig)
    channels: ChannelConfig = field(default_factory=ChannelConfig)
    crops: CropConfig = field(default_factory=CropConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    masks: MaskConfig = field(default_factory=MaskConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= (self.head_warmup or 0) <= 1, f"head_warmup is a share of the run, got {self.head_warmup}.")
        require(0 <= self.drop_path < 1, f"drop_path must be at least 0 and below 1, got {self.drop_path}.")

    def resolve(self, train_rows: int) -> None:
        super().resolve(train_rows)
        side = self.model.grid(self.model.image_size, "model.image_size")  # only now is the weights' patch size known
        if self.crops.local_size is None:
            self.crops.local_size = max(1, round(side * 3 / 7)) * self.model.patch_size
        self.model.grid(self.crops.local_size, "crops.local_size")
        require(
            not self.loss.koleo or (self.group_size or 0) >= 2,
            "KoLeo needs a neighbour for every image. Use a batch_size and group_size of 2 or more, or loss.koleo=0.",
        )

    def footprint(self, sources: Sequence[Source]) -> Footprint:
        model, head, channels = self.model, self.head, self.channels.most(sources)
        sides = [model.image_size] * GLOBAL_CROPS + [self.crops.local_size or 0] * self.crops.local_count
        lengths = [1 + channels // model.in_channels * (side // model.patch_size) ** 2 for side in sides]
        weights = model.weights() + head.weights(model.width) * (1 if head.shared else 2)
        return Footprint(model, weights, lengths, channels * sum(side**2 for side in sides))

    def flop_per_image(self, channels: int) -> float:
        """Of the textbook step: the teacher's forward pass, and the student's forward and backward passes."""
        model, head, local_count = self.model, self.head, self.crops.local_count
        whole, local = (
            channels * (size // model.patch_size) ** 2 for size in (model.image_size, self.crops.local_size or 0)
        )
        masked = whole * self.masks.share * sum(self.masks.ratio) / 2 if self.loss.patch else 0
        row = 2 * head.weights(model.width)
        return 4 * GLOBAL_CROPS * (model.flop(1 + whole) + (1 + masked) * row) + 3 * local_count * (
            model.flop(1 + local) + row
        )
