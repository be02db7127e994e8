"""Attention maps and other activations of a model."""

from collections.abc import Iterable

import torch
from einops import einsum, rearrange
from torch import Tensor

from icvit.api.model import Model
from icvit.models.channel_vit import ChannelViT
from icvit.models.pooling import DecoupledAggregation, JointPooling
from icvit.models.vit import ViT


def backbone_of(model: Model) -> ViT:
    return model.network.backbone if isinstance(model.network, ChannelViT) else model.network


def attention_and_patches(model: Model, image: Tensor) -> tuple[Tensor, Tensor]:
    """For one (C, H, W) image: how much its feature attends to each patch (C, N), and the patch tokens (C, N, D)."""
    block, seen = backbone_of(model).blocks[-1], []
    with block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        patches = model.tokens([image]).patches[0]
    if (pooled := _pooling_attention(model, patches)) is not None:
        return pooled, patches
    qkv = block.get_submodule("attn.qkv")(block.get_submodule("norm1")(seen[0][0]))
    q, k, _ = rearrange(qkv, "g t (three h d) -> three g h t d", three=3, h=model.description.backbone.heads)
    from_cls = (einsum(q[:, :, 0], k, "g h d, g h t d -> g h t") * q.shape[-1] ** -0.5).softmax(dim=-1).mean(dim=1)
    per_group = patches.shape[0] * patches.shape[1] // len(from_cls)  # an MC-ViT has all channels in one group
    return from_cls[:, -per_group:].reshape(patches.shape[:2]), patches


def _pooling_attention(model: Model, patches: Tensor) -> Tensor | None:
    """A model that pools its patches never reads cls, so the pooling's weights say where it looks."""
    pooling = getattr(model.network, "pooling", None)
    if isinstance(pooling, JointPooling):
        return pooling.reduce.weights(patches.flatten(0, 1)).view(patches.shape[:2])
    if isinstance(pooling, DecoupledAggregation) and pooling.within is not None and pooling.within.kind != "mean":
        return pooling.within.weights(patches)
    return None


def principal_components(patches: Tensor) -> Tensor:
    """(B, C, N, D) -> (B, C, N, 3): each channel's first components, over the patches of all images."""
    rows = rearrange(patches, "b c n d -> c (b n) d").double()
    centred = rows - rows.mean(dim=1, keepdim=True)
    directions = torch.linalg.eigh(centred.mT @ centred).eigenvectors[..., -3:].flip(-1)
    return rearrange(centred @ directions, "c (b n) three -> b c n three", b=len(patches))


def channel_correlations(model: Model, images: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """(C, C) each: of the patch tokens that enter the first block, and of the features that leave the last."""
    tokens, features = Correlation(), Correlation()
    with backbone_of(model).patch_embed.register_forward_hook(lambda _, __, output: tokens.add(output[0])):
        for image in images:
            features.add(model.channel_features([image])[0, :, None])
    return tokens.result(), features.result()


class Correlation:
    """Pearson's r between channels' vectors at the same place. Each dimension is centred, so a shared bias is no r."""

    def __init__(self) -> None:
        self.count, self.sums, self.products = 0, torch.zeros(()), torch.zeros(())

    def add(self, vectors: Tensor) -> None:
        """(C, n, D)."""
        vectors = vectors.double().cpu()
        self.count += vectors.shape[1]
        self.sums = self.sums + vectors.sum(dim=1)
        self.products = self.products + vectors.flatten(1) @ vectors.flatten(1).T

    def result(self) -> Tensor:
        covariance = self.products - self.sums @ self.sums.T / self.count
        spread = covariance.diagonal().sqrt()
        return (covariance / torch.outer(spread, spread)).nan_to_num(0, 0, 0).clamp(-1, 1)


def channel_importance(model: Model, images: Iterable[Tensor]) -> Tensor | None:
    """(C,): the mean weight that DAG gives each channel, for a model that has one."""
    if not isinstance(getattr(model.network, "pooling", None), DecoupledAggregation):
        return None
    weights = [found for image in images if (found := model.classify([image]).get("channel_weights")) is not None]
    return torch.cat(weights).mean(dim=0) if weights else None


def alphas(model: Model) -> dict[int, float]:
    """A DC-ViT's share of attention across channels, by block, counted from 1."""
    blocks = enumerate(backbone_of(model).blocks, start=1)
    found = {number: block.get_submodule("attn").alpha for number, block in blocks}
    return {
        number: float(alpha[model.inference.trained_source if len(alpha) > 1 else 0])
        for number, alpha in found.items()
        if isinstance(alpha, Tensor)
    }
