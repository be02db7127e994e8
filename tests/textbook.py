"""Slow, plain versions of the model and the losses, written from the papers' formulas. They take named tensors."""

import torch
import torch.nn.functional as F


def under(tensors, prefix):
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def norm(weights, name, x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weights[f"{name}.weight"] + weights.get(
        f"{name}.bias", 0
    )


def attention(q, k, v, heads):
    """(Q, D), (T, D), (T, D) -> (Q, D)."""
    split = [values.chunk(heads, dim=-1) for values in (q, k, v)]
    return torch.cat([(a @ b.T / a.shape[-1] ** 0.5).softmax(-1) @ c for a, b, c in zip(*split, strict=True)], dim=-1)


def mlp(weights, x):
    if "mlp.w12.weight" in weights:
        gate, value = linear(weights, "mlp.w12", x).chunk(2, dim=-1)
        return linear(weights, "mlp.w3", gate * gate.sigmoid() * value)
    return linear(weights, "mlp.fc2", F.gelu(linear(weights, "mlp.fc1", x)))


def vit(weights, config, image, mask=None, path_scales=None):
    """One image (C, H, W) -> all its tokens (T, D). `path_scales` is (depth, 2): 0 for a dropped branch."""
    size, side = config.patch_size, config.image_size // config.patch_size
    stacks = image[None] if config.in_channels > 1 else image[:, None]
    grid = F.conv2d(stacks, weights["patch_embed.proj.weight"], weights["patch_embed.proj.bias"], stride=size)
    table = weights["pos_embed"][0, 1:].T.reshape(1, -1, side, side)
    positions = F.interpolate(table, grid.shape[-2:], mode="bicubic").flatten(2).mT
    patches = grid.flatten(2).mT
    if mask is not None:
        patches = patches * ~mask[:, None] + weights["mask_token"] * mask[:, None]
    registers = [weights["register_tokens"][0]] if config.registers else []
    x = torch.cat([weights["cls_token"][0] + weights["pos_embed"][0, :1], *registers, *(patches + positions)])
    for depth in range(config.depth):
        block = under(weights, f"blocks.{depth}.")
        first, second = (1, 1) if path_scales is None else path_scales[depth]
        mixed = attention(*linear(block, "attn.qkv", norm(block, "norm1", x)).chunk(3, dim=-1), config.heads)
        x = x + first * block.get("ls1.gamma", 1) * linear(block, "attn.proj", mixed)
        x = x + second * block.get("ls2.gamma", 1) * mlp(block, norm(block, "norm2", x))
    return norm(weights, "norm", x)


def projected(weights, x):
    z = linear(weights, "mlp.4", F.gelu(linear(weights, "mlp.2", F.gelu(linear(weights, "mlp.0", x)))))
    return F.normalize(z, dim=-1)


def head(weights, x):
    return projected(weights, x) @ (weights["gain"] * F.normalize(weights["directions"], dim=-1)).T


def sinkhorn(logits):
    """(n, K) logits over their temperature -> rows that sum to one."""
    q = logits.exp() / logits.exp().sum()
    for _ in range(3):
        q = q / q.sum(0) / q.shape[1]
        q = q / q.sum(1, keepdim=True) / len(q)
    return q * len(q)


def cross_entropy(teacher, student):
    return -(teacher * (student / 0.1).log_softmax(-1)).sum(-1)


def koleo(features):
    unit = F.normalize(features, dim=-1)
    nearest = [min((unit[i] - unit[j]).norm() for j in range(len(unit)) if j != i) for i in range(len(unit))]
    return -(torch.stack(nearest) + 1e-8).log().mean()
