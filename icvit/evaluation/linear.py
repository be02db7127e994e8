"""A linear probe on frozen features: logistic regression, with its penalty chosen on validation rows."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 1e-4)  # strongest first, so that a tie goes to the simpler probe


class Probe(NamedTuple):
    weight: Tensor  # (F + 1, classes); the last row is the bias
    mean: Tensor
    std: Tensor

    def predict(self, features: Tensor) -> Tensor:
        return ((features - self.mean) / self.std @ self.weight[:-1] + self.weight[-1]).argmax(dim=1)


def fit_probe(features: Tensor, labels: Tensor, classes: int, penalty: float, start: Probe | None = None) -> Probe:
    """Minimise the mean cross-entropy plus penalty / 2 * |weight|^2, on standardised features."""
    mean, std = features.mean(dim=0), features.std(dim=0, correction=0).clamp(min=1e-6)
    standard = (features - mean) / std
    weight = (start.weight.clone() if start else features.new_zeros(features.shape[1] + 1, classes)).requires_grad_()
    optimizer = torch.optim.LBFGS([weight], max_iter=200, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(standard @ weight[:-1] + weight[-1], labels) + penalty / 2 * weight[:-1].square().sum()
        loss.backward()
        return loss

    optimizer.step(objective)
    return Probe(weight.detach(), mean, std)


def choose_penalty(train: Tensor, labels: Tensor, validation: Tensor, truth: Tensor, classes: int) -> float:
    correct, probe = [], None
    for penalty in PENALTIES:
        probe = fit_probe(train, labels, classes, penalty, start=probe)
        correct.append(int((probe.predict(validation) == truth).sum()))
    return PENALTIES[correct.index(max(correct))]
