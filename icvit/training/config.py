"""The settings that every training run has."""

import math
from dataclasses import dataclass, field
from typing import Literal

from icvit.errors import require
from icvit.hardware import AttentionKernel, Precision
from icvit.ranges import BelowOne, Count, Natural, NonNegative, Positive, Share

MAX_GROUP_SIZE = 16
SCORES_A_RUN = 5  # on validation rows, after the one at step 0
UNTIMED_STEPS = 1000  # stand in for `minutes`, until steps have been timed


@dataclass
class OptimizerConfig:
    kind: Literal["adamw", "muon"] = "muon"  # muon trains the hidden matrices, and leaves the rest to AdamW
    lr: Positive | None = None  # the peak rate; null scales base_lr to the batch size
    base_lr: Positive = 4e-3  # the peak rate at a batch of base_batch
    base_batch: Count = 1024  # the batch size that base_lr is meant for
    lr_scaling: Literal["sqrt", "linear"] = "sqrt"  # how the rate grows with the batch size
    final_lr: NonNegative = 1e-6  # where the cosine decay ends
    warmup: Share = 0.1  # share of the run
    weight_decay: tuple[NonNegative, NonNegative] = (0.04, 0.4)  # at the start and at the end
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)  # of AdamW
    layer_decay: Positive = 0.9  # each block trains at this share of the next one's rate
    patch_lr: NonNegative = 0.2  # a further factor on the patch embedding's rate
    clip: Positive | None = 3.0  # the greatest gradient norm
    clip_each: Literal["model", "module", "tensor"] = "module"  # what one norm covers

    def peak_lr(self, batch_size: int) -> float:
        ratio = batch_size / self.base_batch
        return self.lr or self.base_lr * (math.sqrt(ratio) if self.lr_scaling == "sqrt" else ratio)


@dataclass
class TrainingConfig:
    section = ""  # the command

    steps: Natural | None = None  # of steps, epochs and minutes, the last one given wins; 0 saves the untrained model
    epochs: NonNegative | None = 100  # passes over the train rows of all sources
    minutes: Positive | None = None  # as many steps as fit in this time, by timing some at the first start
    batch_size: Count = 128  # global: over all processes and micro-batches
    accumulate: Count = 1  # micro-batches a step on each process; unless given, it rises until a step fits in memory
    group_size: Count | None = None  # samples that a loss compares, and that share random draws; null is up to 16
    adapt: bool = True  # let the settings with a star follow the data and the budget, where they are not given
    max_image_size: Count = 224  # where model.image_size adapts, larger images are shrunk to this
    seed: Natural = 0  # decides the weights' start, the order of samples and every augmentation
    workers: Natural | None = None  # loader processes; null follows the allotted cores
    precision: Precision = "auto"  # auto is bf16 where it is native, else fp16 on a GPU and fp32 on a CPU
    compile: Literal["auto", "true", "false"] = "auto"  # auto: on a GPU, if a compiler exists and the run repays it
    cuda_graph: bool = True  # on a GPU, replay each step as a CUDA graph
    attention: AttentionKernel = "auto"  # auto picks by shape and device
    parallel: Literal["ddp", "fsdp"] = "ddp"  # fsdp splits weights, gradients and optimiser state over processes
    recompute: bool = False  # activation checkpointing; unless given, it is on where accumulating is not enough
    log_every: Count = 20  # steps between rows of metrics
    sinks: list[Literal["tensorboard", "wandb"]] = field(default_factory=list)  # where metrics also go
    checkpoint_every: Count = 1000  # in steps; the last two checkpoints are kept
    checkpoint_minutes: Positive = 30  # a checkpoint is also saved when the last one is this old
    max_damaged: Natural = 100  # damaged samples that are replaced before the run stops
    eval_every: Natural | None = None  # steps between scores on validation rows; null is 5 times a run, 0 is never
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)

    def __post_init__(self) -> None:
        require(self.seed < 2**63, f"seed must be below 2^63, got {self.seed}.")
        require(self.steps is not None or self.epochs is not None or self.minutes, "Set steps, epochs or minutes.")
        require(
            self.batch_size % (self.group_size or 1) == 0,
            f"batch_size ({self.batch_size}) must be a multiple of group_size ({self.group_size}).",
        )

    def count_steps(self, train_rows: int) -> None:
        if self.steps is None:
            self.steps = UNTIMED_STEPS if self.minutes else math.ceil((self.epochs or 0) * train_rows / self.batch_size)
        self.epochs = None

    def usual_group_size(self) -> int:
        """If possible an even number of sub-batches, so that a run can move to two processes; never a lone sample."""
        fitting = [size for size in range(2, MAX_GROUP_SIZE + 1) if self.batch_size % (size * self.accumulate) == 0]
        even = [size for size in fitting if self.batch_size // size % 2 == 0]
        return max(even or fitting, default=max(1, self.batch_size // self.accumulate))

    def resolve(self, train_rows: int) -> None:
        """Fill in the values that follow from the data and the batch size."""
        self.count_steps(train_rows)
        self.group_size = self.group_size or self.usual_group_size()
        if self.eval_every is None:
            self.eval_every = math.ceil((self.steps or 0) / SCORES_A_RUN)
        self.optimizer.lr = self.optimizer.peak_lr(self.batch_size)
