"""DINO's weighted k-nearest-neighbour classifier."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from icvit.evaluation.config import KnnConfig

CHUNK_SIMILARITIES = 2**24


def knn_predict(train: Tensor, labels: Tensor, queries: Tensor, config: KnnConfig) -> Tensor:
    return knn_predict_each(train, labels, queries, [config.k], config.temperature)[0]


def knn_predict_each(train: Tensor, labels: Tensor, queries: Tensor, ks: Sequence[int], temperature: float) -> Tensor:
    """Predictions (len(ks), queries, ...) from one search, on the device of `train`."""
    train, labels, predictions = F.normalize(train, dim=1), labels.to(train.device), []
    for chunk in queries.split(max(1, CHUNK_SIMILARITIES // len(train))):
        cosines, neighbours = (F.normalize(chunk.to(train.device), dim=1) @ train.T).topk(min(max(ks), len(train)))
        predictions.append(torch.stack([vote(cosines[:, :k], labels[neighbours[:, :k]], temperature) for k in ks]))
    return torch.cat(predictions, dim=1).cpu()


def vote(cosines: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Each neighbour (n, k) votes for its label with weight exp(cosine / temperature).

    Where images have several labels (n, k, classes), those with over half of the weight are predicted.
    """
    weights = (cosines / temperature).softmax(dim=1)
    if labels.ndim == 3:
        return (weights[..., None] * labels).sum(dim=1) - 0.5
    return weights.new_zeros(len(weights), int(labels.max()) + 1).scatter_add_(1, labels, weights).argmax(dim=1)
