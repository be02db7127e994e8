"""The settings of `icvit embed` and `icvit eval`."""

from dataclasses import dataclass, field
from typing import Literal

from icvit.data.images import Fit, Interpolation
from icvit.errors import require
from icvit.hardware import AttentionKernel, Precision

MAX_SUBSETS = 4095

Split = Literal["val", "test"]
Metric = Literal["cosine", "l2"]


@dataclass
class InputConfig:
    size: int | None = None  # side in pixels; null is the size that the model was trained at
    max_size: int | None = None  # a cap on that default, which finetuned models ignore
    fit: Fit | None = None  # pad to a square, crop the central one, or squeeze; null is the weights' data.fit
    interpolation: Interpolation = "bicubic"  # of resizing, which is antialiased


@dataclass
class FeatureConfig:
    blocks: int = 1  # the cls tokens of this many last blocks
    mean_patch: bool = True  # and the last block's mean patch token
    channels: Literal["concat", "mean"] = "concat"  # how the channels' features are joined
    # Use how bright each plane is, for weights with data.normalize=levels. null does, unless it misleads `eval`.
    levels: bool | None = None

    def __post_init__(self) -> None:
        require(self.blocks >= 1, f"features.blocks must be at least 1, got {self.blocks}.")


@dataclass
class EmbedConfig:
    section = "eval"

    input: InputConfig = field(default_factory=InputConfig)
    features: FeatureConfig = field(default_factory=FeatureConfig)
    channels: list[str] = field(default_factory=list)  # the default of --channels; empty is all
    partial: list[str] = field(default_factory=list)  # `eval` also scores with these channels alone
    stats: str | None = None  # scale by `data`, `per-image` or a file's statistics; null is as in training
    source: str | None = None  # the trained source that the data belongs to, where several fit
    batch_size: int = 64  # images at a time; a CPU takes fewer where that is faster
    seed: int = 0  # of held-out rows, probes, drawn subsets and intervals
    workers: int | None = None  # loader processes; null follows the allotted cores
    precision: Precision = "auto"  # as in training
    compile: Literal["auto", "true", "false"] = "auto"  # as in training
    attention: AttentionKernel = "auto"  # as in training

    def __post_init__(self) -> None:
        require(self.batch_size >= 1, f"batch_size must be at least 1, got {self.batch_size}.")
        require(min(self.seed, self.workers or 0) >= 0, "seed and workers cannot be negative.")


@dataclass
class KnnConfig:
    k: int = 20  # the neighbours that vote
    temperature: float = 0.07  # a vote weighs exp(cosine / temperature)
    also: list[int] = field(default_factory=lambda: [10, 100, 200])  # other values of k to report

    def __post_init__(self) -> None:
        require(min([self.k, self.temperature, *self.also]) > 0, "knn.k, knn.also and knn.temperature must be above 0.")


@dataclass
class LinearConfig:
    # DINOv2's grid, for a batch of 256
    rates: list[float] = field(
        default_factory=lambda: [1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1]
    )
    features: Literal["grid", "fixed"] = "grid"  # choose the blocks, mean patch and levels; or as `features` says
    steps: int | None = None  # null is 40 epochs, within 300 to 12,500 steps
    batch_size: int = 128  # rows of features in a probe's step
    penalty: float = 30.0  # L2, against the summed loss (scikit-learn's 1 / C), so it fades as the rows grow many

    def __post_init__(self) -> None:
        require(self.rates and min(self.rates) > 0, "linear.rates needs one or more values, all above 0.")
        require(self.steps is None or self.steps >= 1, f"linear.steps must be at least 1, got {self.steps}.")
        require(self.batch_size >= 1, f"linear.batch_size must be at least 1, got {self.batch_size}.")
        require(self.penalty >= 0, f"linear.penalty cannot be negative, got {self.penalty}.")


@dataclass
class SubsetConfig:
    limit: int = 255  # where there are more subsets, about this many are drawn

    def __post_init__(self) -> None:
        require(1 <= self.limit <= MAX_SUBSETS, f"subsets.limit must be from 1 to {MAX_SUBSETS:,}, got {self.limit}.")


@dataclass
class ChammiConfig:
    classifier: Literal["knn", "sgd", "linear"] = "knn"  # knn takes the one nearest neighbour
    metric: Metric = "cosine"  # of knn


@dataclass
class EvalConfig(EmbedConfig):
    knn: KnnConfig = field(default_factory=KnnConfig)
    linear: LinearConfig = field(default_factory=LinearConfig)
    subsets: SubsetConfig = field(default_factory=SubsetConfig)
    chammi: ChammiConfig = field(default_factory=ChammiConfig)
    fractions: list[float] = field(default_factory=list)  # also score with these shares of each class's train rows
    group: str | None = None  # columns such as plate,well whose rows stay on one side, in place of the packed groups
    folds: int | None = None  # cross-validate by group over the train and val rows, in place of --split
    cache: bool = True  # keep features for the next classifier

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            all(0 < fraction <= 1 for fraction in self.fractions),
            f"fractions must be above 0 and at most 1, as in fractions=0.01,0.1; got {self.fractions}.",
        )
        require(self.folds is None or self.folds >= 2, f"folds must be at least 2, got {self.folds}.")
