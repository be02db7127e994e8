"""The settings of `icvit eval`."""

from dataclasses import dataclass, field
from typing import Literal

from icvit.errors import require
from icvit.inference.config import EmbedConfig
from icvit.ranges import Count, NonNegative, Positive, PositiveShare, Several

MAX_SUBSETS = 4095

Split = Literal["val", "test"]
Metric = Literal["cosine", "l2"]


@dataclass
class KnnConfig:
    k: Count = 20  # the neighbours that vote
    temperature: Positive = 0.07  # a vote weighs exp(cosine / temperature)
    also: list[Count] = field(default_factory=lambda: [10, 100, 200])  # other values of k to report


@dataclass
class LinearConfig:
    # DINOv2's grid, for a batch of 256
    rates: list[float] = field(
        default_factory=lambda: [1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1]
    )
    features: Literal["grid", "fixed"] = "grid"  # choose the blocks, mean patch and levels; or as `features` says
    steps: Count | None = None  # null is 40 epochs, within 300 to 12,500 steps
    batch_size: Count = 128  # rows of features in a probe's step
    penalty: NonNegative = 30.0  # L2, against the summed loss (scikit-learn's 1 / C), so it fades as the rows grow many

    def __post_init__(self) -> None:
        require(self.rates and min(self.rates) > 0, "linear.rates needs one or more values, all above 0.")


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
    label: list[str] = field(default_factory=list)  # score these columns, each in turn, in place of the label
    fractions: list[PositiveShare] = field(default_factory=list)  # also score with these shares of the train rows
    group: str | None = None  # columns such as plate,well whose rows stay on one side, in place of the packed groups
    folds: Several | None = None  # cross-validate by group over the train and val rows, in place of --split
    cache: bool = True  # keep features for the next classifier
