"""DINOv2's linear probe on cached features: a head for every learning rate and choice of features, trained together.

Unlike DINOv2's, it standardises the features, starts from zero and has a small L2 penalty. With these, one grid of
rates fits any encoder, and sets of a few hundred images do not overfit.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icvit.console import progress
from icvit.errors import require
from icvit.evaluation.config import LinearConfig
from icvit.evaluation.partitions import Partition
from icvit.evaluation.standardizing import ROWS_AT_A_TIME, moments
from icvit.targets.classes import SingleLabel, score, target_of

EPOCHS, MIN_STEPS, MAX_STEPS = 40, 300, 12_500
MOMENTUM = 0.9
BASE_BATCH = 256
MAX_WEIGHTS = 2**25  # of the heads that train together; with their velocities, 256 MB


class Head(NamedTuple):
    columns: slice  # of the features
    rate: float


@dataclass
class Probes:
    """Heads on features (n, F). Rows are given by number, so that the features are never copied whole."""

    features: Tensor
    labels: Tensor
    classes: int
    config: LinearConfig
    seed: int
    device: torch.device
    spreads: Tensor | float = 1.0  # (F,): what each column is standardised to; a wider one is penalised less

    def predict(self, partition: Partition, choices: Sequence[slice]) -> tuple[Tensor, Head]:
        """The predictions for the scored rows, by the head that does best on the validation rows."""
        grid, best = self.choose(partition, choices, target_of(self.labels).measure)
        head = grid.heads[best]
        if np.isin(partition.validation, partition.train).any():  # held-out rows have served, and go back to training
            return self.predict_with(head, partition.train, partition.scored), head
        return grid.predict(self.features, partition.scored)[best], head

    def choose(self, partition: Partition, choices: Sequence[slice], measure: str) -> tuple["Grid", int]:
        """Trained heads, and the number of the best among them. A tie goes to the earlier choice and lower rate."""
        train, truth = np.setdiff1d(partition.train, partition.validation), self.labels[partition.validation]

        def best_of(columns: Sequence[slice], rates: list[float]) -> tuple[tuple[float, float], Grid, int]:
            grid = self._at(rates).fit(train, columns)
            scores = [score(predicted, truth) for predicted in grid.predict(self.features, partition.validation)]
            ranks = [(each[measure], each["accuracy"]) for each in scores]
            return max(ranks), grid, ranks.index(max(ranks))

        return max(itertools.starmap(best_of, self._parts(choices)), key=lambda found: found[0])[1:]

    def _parts(self, choices: Sequence[slice]) -> list[tuple[Sequence[slice], list[float]]]:
        """The grid as choices and rates that fit in memory together. Heads do not affect each other."""
        rates, sizes = sorted(self.config.rates), [self.classes * len(self.features[0, each]) for each in choices]
        if sum(sizes) * len(rates) <= MAX_WEIGHTS:
            return [(choices, rates)]
        counts = [max(1, MAX_WEIGHTS // size) for size in sizes]
        return [
            ([columns], rates[start : start + count])
            for columns, count in zip(choices, counts, strict=True)
            for start in range(0, len(rates), count)
        ]

    def _at(self, rates: list[float]) -> "Probes":
        return replace(self, config=replace(self.config, rates=rates))

    def predict_with(self, head: Head, train: np.ndarray, scored: np.ndarray) -> Tensor:
        return self._at([head.rate]).fit(train, [head.columns]).predict(self.features, scored)[0]

    def fit(self, rows: np.ndarray, choices: Sequence[slice]) -> "Grid":
        config = self.config
        steps = config.steps or int(np.clip(EPOCHS * len(rows) // config.batch_size, MIN_STEPS, MAX_STEPS))
        penalty = config.penalty / len(rows)
        mean, std = moments(self.features, rows)
        mean, std = mean.to(self.device), (std / self.spreads).to(self.device)
        grid = Grid(mean, std, choices, self.classes, config, target_of(self.labels))
        with progress("Training probes", steps) as advance:
            for step, batch in zip(range(steps), _batches(rows, config.batch_size, self.seed), strict=False):
                features, labels = (
                    part.index_select(0, batch).to(self.device) for part in (self.features, self.labels)
                )
                grid.step(features, labels, (1 + math.cos(math.pi * step / steps)) / 2, penalty)
                advance()
        require(grid.is_finite(), "A linear probe diverged. Lower linear.rates or linear.penalty.")
        return grid


class Grid:
    """Linear heads under SGD with momentum. Those on the same columns are one matrix, so a step is two products."""

    def __init__(
        self,
        mean: Tensor,
        std: Tensor,
        choices: Sequence[slice],
        classes: int,
        config: LinearConfig,
        target: SingleLabel,
    ) -> None:
        self.mean, self.std, self.choices, self.classes, self.target = mean, std, choices, classes, target
        rates = sorted(config.rates)
        self.heads = [Head(columns, rate) for columns in choices for rate in rates]
        self.rates = mean.new_tensor(rates).repeat_interleave(classes)[:, None] * config.batch_size / BASE_BATCH
        # For each choice: a weight (rates * classes, F) and a bias, then their velocities.
        self.layers = [
            [mean.new_zeros(len(self.rates), width) for width in (len(mean[columns]), 1) * 2] for columns in choices
        ]

    def step(self, features: Tensor, labels: Tensor, schedule: float, penalty: float) -> None:
        """The gradient of cross-entropy is written out, because autograd would cost more than these small products."""
        standard, count = (features - self.mean).div_(self.std), len(features)
        targets = self.target.indicators(labels, self.classes).T.to(standard.dtype)
        for columns, (weight, bias, weight_velocity, bias_velocity) in zip(self.choices, self.layers, strict=True):
            logits = torch.addmm(bias, weight, standard[:, columns].T).view(-1, self.classes, count)
            chances = self.target.probabilities(logits)
            errors = F.hardshrink(chances.sub_(targets), 1e-12).view(-1, count)  # denormal numbers are very slow
            weight_velocity.addmm_(errors, standard[:, columns], beta=MOMENTUM, alpha=1 / count)
            weight_velocity.add_(weight, alpha=penalty)
            bias_velocity.mul_(MOMENTUM).add_(errors.mean(dim=1, keepdim=True))
            weight.addcmul_(weight_velocity, self.rates, value=-schedule)
            bias.addcmul_(bias_velocity, self.rates, value=-schedule)

    def predict(self, features: Tensor, rows: np.ndarray) -> Tensor:
        """(heads, len(rows), ...)."""
        predictions = []
        for batch in torch.from_numpy(rows).split(ROWS_AT_A_TIME):
            standard = (features[batch].to(self.mean.device) - self.mean) / self.std
            layers = zip(self.choices, self.layers, strict=True)
            logits = torch.cat([torch.addmm(bias, weight, standard[:, part].T) for part, (weight, bias, *_) in layers])
            predictions.append(self.target.predict(logits.unflatten(0, (-1, self.classes)).mT).cpu())
        return torch.cat(predictions, dim=1)

    def is_finite(self) -> bool:
        return all(weight.isfinite().all() for weight, *_ in self.layers)


def _batches(rows: np.ndarray, size: int, seed: int) -> Iterator[Tensor]:
    """Endless full batches of shuffled rows."""
    rng, size = np.random.default_rng(seed), min(size, len(rows))
    while True:
        yield from torch.from_numpy(rng.permutation(rows)[: len(rows) // size * size]).split(size)
