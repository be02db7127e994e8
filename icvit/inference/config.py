"""The settings of `icvit embed`, which `icvit eval` shares."""

from dataclasses import dataclass, field
from typing import Literal

from icvit.data.images import Fit, Interpolation
from icvit.hardware import AttentionKernel, Precision
from icvit.models.config import ViTConfig
from icvit.ranges import BelowOne, Count, Natural

OVERLAP = 0.25


@dataclass
class InputConfig:
    size: Count | None = None  # side in pixels; null is as trained or, for stock models, about the images' own
    max_size: Count | None = None  # use the size that the model was trained at, up to this; finetuned models ignore it
    fit: Fit | None = None  # pad to a square, crop the central one, or squeeze; null is the weights' data.fit
    interpolation: Interpolation = "bicubic"  # of resizing, which is antialiased
    rgb: bool | None = None  # give a stock model 3 channels as colours; null does for 8-bit RGB, unless stats is set


@dataclass
class FeatureConfig:
    blocks: Count = 1  # the cls tokens of this many last blocks
    mean_patch: bool = True  # and the last block's mean patch token
    channels: Literal["concat", "mean"] = "concat"  # how the channels' features are joined
    # Use how bright each plane is, for weights with data.normalize=levels. null does, unless it misleads `eval`.
    levels: bool | None = None


@dataclass
class EmbedConfig:
    section = "eval"

    input: InputConfig = field(default_factory=InputConfig)
    features: FeatureConfig = field(default_factory=FeatureConfig)
    model: ViTConfig = field(default_factory=ViTConfig)  # of `--weights random`; other weights have their own
    channels: list[str] = field(default_factory=list)  # the default of --channels; empty is all
    partial: list[str] = field(default_factory=list)  # `eval` also scores with these channels alone
    stats: str | None = None  # scale by `data`, `per-image` or a file's statistics; null is as in training
    source: str | None = None  # the trained source that the data belongs to, where several fit
    batch_size: Count = 64  # images at a time; a CPU takes fewer where that is faster
    seed: Natural = 0  # of held-out rows, probes, drawn subsets and intervals
    workers: Natural | None = None  # loader processes; null follows the allotted cores
    precision: Precision = "auto"  # as in training
    compile: Literal["auto", "true", "false"] = "auto"  # as in training
    attention: AttentionKernel = "auto"  # as in training


@dataclass
class PredictConfig(EmbedConfig):
    overlap: BelowOne = OVERLAP  # for maps: the share of a window's side that its neighbour covers too
    any_pixel_size: bool = False  # map images whose pixels are over 1.5 times as large or as small as those trained on
