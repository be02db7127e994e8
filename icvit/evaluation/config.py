"""The settings of `icvit embed` and `icvit eval`."""

from dataclasses import dataclass, field
from typing import Literal

from icvit.data.images import Fit, Interpolation
from icvit.errors import require
from icvit.hardware import Precision


@dataclass
class InputConfig:
    size: int | None = None  # side in pixels; null is the size that the model was trained at
    fit: Fit = "crop"  # resize the short side and take the centre, or squeeze the whole image into the square
    interpolation: Interpolation = "bicubic"


@dataclass
class FeatureConfig:
    blocks: int = 1  # the cls tokens of this many last blocks
    mean_patch: bool = True  # and the last block's mean patch token
    channels: Literal["concat", "mean"] = "concat"  # how the channels' features are joined

    def __post_init__(self) -> None:
        require(self.blocks >= 1, f"features.blocks must be at least 1, got {self.blocks}.")


@dataclass
class EmbedConfig:
    section = "eval"

    input: InputConfig = field(default_factory=InputConfig)
    features: FeatureConfig = field(default_factory=FeatureConfig)
    stats: str | None = None  # scale by `data`, `per-image` or a file's statistics; null is as in training
    source: str | None = None  # the trained source that the data belongs to, where several fit
    batch_size: int = 64
    seed: int = 0
    workers: int | None = None
    precision: Precision = "auto"
    compile: Literal["auto", "true", "false"] = "auto"

    def __post_init__(self) -> None:
        require(self.batch_size >= 1, f"batch_size must be at least 1, got {self.batch_size}.")
        require(min(self.seed, self.workers or 0) >= 0, "seed and workers cannot be negative.")


@dataclass
class KnnConfig:
    k: int = 20
    temperature: float = 0.07

    def __post_init__(self) -> None:
        require(self.k >= 1 and self.temperature > 0, "knn.k and knn.temperature must be above 0.")


@dataclass
class EvalConfig(EmbedConfig):
    partial: list[str] = field(default_factory=list)  # also score with these channels alone
    knn: KnnConfig = field(default_factory=KnnConfig)
