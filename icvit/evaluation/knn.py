"""DINO's weighted k-nearest-neighbour classifier."""

import torch
import torch.nn.functional as F
from torch import Tensor

from icvit.evaluation.config import KnnConfig

CHUNK_SIMILARITIES = 2**24


def knn_predict(train: Tensor, labels: Tensor, queries: Tensor, config: KnnConfig) -> Tensor:
    """Each of a query's k most similar rows votes for its class with weight exp(cosine / temperature)."""
    train, classes = F.normalize(train, dim=1), int(labels.max()) + 1
    predictions = []
    for chunk in F.normalize(queries, dim=1).split(max(1, CHUNK_SIMILARITIES // len(train))):
        cosines, neighbours = (chunk @ train.T).topk(min(config.k, len(train)), dim=1)
        weights = (cosines / config.temperature).softmax(dim=1)
        predictions.append(
            weights.new_zeros(len(chunk), classes).scatter_add_(1, labels[neighbours], weights).argmax(1)
        )
    return torch.cat(predictions)
