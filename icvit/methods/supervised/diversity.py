"""DiChaViT's token diversity loss and channel sampling (Pham and Plummer, arXiv 2405.16419)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from icvit.hardware import widen


def token_diversity(tokens: Tensor, same_weight: float, different_weight: float) -> Tensor:
    """TDL: the mean cosine between patch projections (B, k, N, D) of one channel, and of different channels.

    The cosines of all pairs in a set add up to the squared length of its sum, so no pair is ever formed.
    """
    _, channels, patches, _ = tokens.shape
    unit = F.normalize(widen(tokens), dim=-1)
    sums = unit.sum(dim=2)  # (B, k, D)
    within, overall = sums.square().sum(dim=(1, 2)), sums.sum(dim=1).square().sum(dim=1)
    same = (within - unit.square().sum(dim=(1, 2, 3))) / max(1, channels * patches * (patches - 1))
    different = (overall - within) / max(1, channels * (channels - 1) * patches**2)
    return (same_weight * same + different_weight * different).mean()


@torch.no_grad()
def diverse_channels(embeddings: Tensor, anchor: Tensor, count: int, gumbel: Tensor, temperature: float) -> Tensor:
    """DCS: the `anchor` channel and count - 1 others, the less like it the likelier. (C, D) -> (count,), ascending.

    The top of logits plus Gumbel noise is a draw without replacement, and does not underflow at low temperatures.
    """
    keys = (1 - F.cosine_similarity(embeddings, embeddings[anchor], dim=-1)) / temperature + gumbel
    return keys.index_fill(0, anchor, torch.inf).topk(count).indices.sort().values
