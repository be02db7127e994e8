"""Many channel subsets at once, with the work that they have in common done once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from icvit.console import progress
from icvit.evaluation.config import KnnConfig
from icvit.evaluation.knn import CHUNK_SIMILARITIES, vote
from icvit.models.attention import Across
from icvit.models.block import output_of
from icvit.models.channel_vit import ChannelViT
from icvit.models.pooling import Tokens

Subset = tuple[int, ...]  # places among the channels
SUBSETS_AT_A_TIME = 16


def logits_on_subsets(
    model: ChannelViT, images: Tensor, ids: Tensor, source: int, subsets: Sequence[Subset], levels: Tensor | None = None
) -> Tensor:
    """(B, C, H, W) -> (B, subsets, classes). A DC-ViT's first blocks see each channel alone, so they run once."""
    encoder, backbone = model.config.encoder, model.backbone
    levels = images.new_zeros(*images.shape[:2], 0) if levels is None else levels
    if not encoder.dsa:
        each = [model(images[:, subset], ids[list(subset)], source, levels[:, subset])[1] for subset in subsets]
        return torch.stack(each, dim=1)
    patches = model.embed(images, ids, source, levels)
    if model.memory_tokens is not None:
        patches = torch.cat([model.memory_tokens.expand(*patches.shape[:2], -1, -1), patches], dim=2)
    shared, blocks = backbone.prepend(patches), list(backbone.blocks)
    alone = min(encoder.crossing_layers(len(blocks)), default=len(blocks) + 1) - 1
    for block in blocks[:alone]:
        shared = output_of(block(shared))
    across, leading = Across(source if encoder.alpha_per_source else 0), backbone.leading + encoder.memory_tokens
    wanted, logits = None if model.config.pooling.reads_patches else 1, []
    for subset in subsets:
        tokens = shared[:, subset]
        for block in blocks[alone:]:
            tokens = block(tokens, None, wanted if block is blocks[-1] else None, across)
        tokens = backbone.norm(output_of(tokens))
        pooled = model.pooling(Tokens(tokens[:, :, :leading], tokens[:, :, leading:]))
        logits.append(model.classifier(pooled.feature)[:, model.class_slices[source]])
    return torch.stack(logits, dim=1)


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
