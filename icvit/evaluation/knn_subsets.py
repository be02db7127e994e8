"""k-NN on many channel subsets at once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from icvit.console import progress
from icvit.evaluation.config import KnnConfig
from icvit.evaluation.knn import CHUNK_SIMILARITIES, vote

Subset = tuple[int, ...]  # places among the channels
SUBSETS_AT_A_TIME = 16


def knn_on_subsets(
    train: Tensor, labels: Tensor, queries: Tensor, subsets: Sequence[Subset], config: KnnConfig
) -> Tensor:
    """k-NN on each subset's concatenated features: (n, C, F) twice -> (subsets, queries, ...).

    A dot product of concatenations is the sum of the channels' dot products, and those are computed once.
    """
    channels, labels, k = train.shape[1], labels.to(train.device), min(config.k, len(train))
    members = train.new_tensor([[place in subset for place in range(channels)] for subset in subsets])

    def inverse_norms(features: Tensor) -> Tensor:
        return (members @ features.norm(dim=2).square().T).clamp(min=1e-24).rsqrt()  # (subsets, n)

    train_scales, predictions = inverse_norms(train), []
    with progress("Scoring subsets", len(queries)) as advance:
        for chunk in queries.split(max(1, CHUNK_SIMILARITIES // (len(train) * max(channels, SUBSETS_AT_A_TIME)))):
            chunk = chunk.to(train.device)
            dots = torch.stack([chunk[:, place] @ train[:, place].T for place in range(channels)])
            parts = (part.split(SUBSETS_AT_A_TIME) for part in (members, train_scales, inverse_norms(chunk)))
            votes = []
            for some, scales, query_scales in zip(*parts, strict=True):
                nearest, neighbours = torch.tensordot(some, dots, 1).mul_(scales[:, None]).topk(k)  # (some, chunk, k)
                cosines = (nearest * query_scales[..., None]).flatten(0, 1)
                votes.append(vote(cosines, labels[neighbours.flatten(0, 1)], config.temperature))
            predictions.append(torch.cat(votes).unflatten(0, (len(subsets), -1)).cpu())
            advance(len(chunk))
    return torch.cat(predictions, dim=1)
