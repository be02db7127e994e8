"""Finetuning's augmentations that are no crop, flip or blur. All channels share the draws."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from icvit.ranges import Natural, Share

HOLES, HOLE_SIDE = 10, 10
DEFOCUS_RADII, DEFOCUS_SIGMA = (1, 3), (0.1, 0.5)
WARP_REACH = 0.1  # of the image's side


@dataclass
class DistortConfig:
    slide: Share = 0.0625  # move by whole pixels, up to this share of the side, and mirror the border
    pad: Natural = 0  # pad by this many pixels at a random offset, then crop back at another
    rotate: Share = 0.0  # chance of one of: either flip, a rotation within 90, 180 or 270 degrees
    warp: Share = 0.0  # chance of a thin-plate-spline warp
    defocus: Share = 0.0  # chance of a blur with a disk
    holes: Share = 0.0  # chance of ten blank squares


class Distortions(NamedTuple):
    zeros: Tensor  # (B, C): where a stored 0 lies; padding and holes take that value
    shift: Tensor  # (B, 2): right and down, in pixels
    matrix: Tensor  # (B, 2, 2): from an output's (x, y) to where it is read
    warp: Tensor  # (B, 9, 2): how far each control point's reading place moves, with the image spanning -1 to 1
    defocus: Tensor  # (B, 2): radius (0 for none) and sigma
    holes: Tensor  # (B, HOLES, 2): top and left; far outside for none
    slide: Tensor  # (B, 2): as shift


def draw_distortions(rng: np.random.Generator, zeros: np.ndarray, size: int, config: DistortConfig) -> Distortions:
    count = len(zeros)
    rotated, warped, defocused, holed = rng.random((4, count)) < [
        [config.rotate],
        [config.warp],
        [config.defocus],
        [config.holes],
    ]
    shift = np.subtract(*rng.integers(config.pad + 1, size=(2, count, 2)))
    choice = np.where(rotated, rng.integers(5, size=count), 5)  # two flips, three rotations, nothing
    angle = np.radians(np.array([0, 0, 90, 180, 270, 0])[choice] * rng.uniform(-1, 1, count))
    matrix = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]).transpose(2, 0, 1)
    matrix *= np.where(choice[:, None] == [0, 1], -1, 1)[:, None]
    warp = rng.uniform(-2 * WARP_REACH, 2 * WARP_REACH, (count, 9, 2)) * warped[:, None, None]
    radius = rng.integers(DEFOCUS_RADII[0], DEFOCUS_RADII[1] + 1, count) * defocused
    defocus = np.stack([radius, rng.uniform(*DEFOCUS_SIGMA, count) * defocused], axis=1)
    holes = np.where(holed[:, None, None], rng.integers(max(1, size - HOLE_SIDE + 1), size=(count, HOLES, 2)), size)
    reach = round(config.slide * size)
    slide = rng.integers(-reach, reach + 1, (count, 2))
    return Distortions(*map(torch.from_numpy, (zeros, shift, matrix, warp, defocus, holes, slide)))


def distort(images: Tensor, drawn: Distortions, config: DistortConfig) -> Tensor:
    """(B, C, S, S) -> the same."""
    with torch.autocast(images.device.type, enabled=False):
        size, zeros = images.shape[-1], drawn.zeros.to(images.dtype)[..., None, None]
        images = displace(images, drawn, config, zeros, "bilinear")
        if config.defocus:
            images = _defocus(images, *drawn.defocus.to(images.dtype).T)
        if config.holes:
            offsets = torch.arange(size, device=images.device) - drawn.holes[..., None]  # (B, HOLES, 2, S)
            rows, columns = ((offsets >= 0) & (offsets < HOLE_SIDE)).to(images.dtype).unbind(dim=2)
            images = torch.where((rows.mT @ columns)[:, None] > 0, zeros, images)
        return images


def displace(images: Tensor, drawn: Distortions, config: DistortConfig, fill: Tensor, interpolation: str) -> Tensor:
    """The distortions that move pixels, which a label raster must follow. Padding takes the value `fill`."""
    with torch.autocast(images.device.type, enabled=False):
        size = images.shape[-1]
        if config.slide:
            images = _move(images, drawn.slide, "reflection")
        if config.pad:
            images = _move(images - fill, drawn.shift, "zeros") + fill
        if config.rotate or config.warp:
            grid = _grid(size, images) @ drawn.matrix.to(images.dtype).mT[:, None]
            if config.warp:
                grid = grid + (
                    _spline_weights(size, images.device).to(images.dtype) @ drawn.warp.to(images.dtype)
                ).view_as(grid)
            images = F.grid_sample(images, grid, interpolation, padding_mode="reflection", align_corners=True)
        return images


def _move(images: Tensor, pixels: Tensor, border: str) -> Tensor:
    """By whole `pixels` (B, 2), so that no value is interpolated."""
    size = images.shape[-1]
    grid = _grid(size, images) - 2 * pixels[:, None, None].to(images.dtype) / (size - 1)
    return F.grid_sample(images, grid, mode="nearest", padding_mode=border, align_corners=True)


def _grid(size: int, like: Tensor) -> Tensor:
    """(S, S, 2): each pixel's (x, y), from -1 to 1."""
    axis = torch.linspace(-1, 1, size, dtype=like.dtype, device=like.device)
    return torch.stack(torch.meshgrid(axis, axis, indexing="xy"), dim=-1)


def control_points() -> Tensor:
    """(13, 2): a 3 x 3 grid that moves, then the four corners, which do not."""
    inner, outer = torch.tensor([-0.5, 0, 0.5], dtype=torch.float64), torch.tensor([-1, 1], dtype=torch.float64)
    return torch.cat([torch.cartesian_prod(inner, inner), torch.cartesian_prod(outer, outer)])


@functools.cache
def _spline_weights(size: int, device: torch.device) -> Tensor:
    """(S * S, 9): a thin-plate spline is linear in its control points' moves, and these points never change."""
    controls = control_points()

    def basis(points: Tensor) -> Tensor:
        squared = (points[:, None] - controls).square().sum(dim=-1)
        return torch.cat([torch.xlogy(squared, squared), torch.ones_like(points[:, :1]), points], dim=1)

    top = basis(controls)
    system = torch.cat([top, F.pad(top[:, len(controls) :].T, (0, 3))])
    return (basis(_grid(size, controls).flatten(0, 1)) @ torch.linalg.inv(system)[:, :9]).to(device)


def _defocus(images: Tensor, radius: Tensor, sigma: Tensor) -> Tensor:
    """Blur each image with its own disk, softened by a Gaussian."""
    reach = DEFOCUS_RADII[1] + 1
    axis = torch.arange(-reach, reach + 1, dtype=images.dtype, device=images.device)
    disk = (axis[:, None] ** 2 + axis**2 <= radius[:, None, None] ** 2).to(images.dtype)
    soften = torch.exp(-0.5 * ((axis[:, None] - axis) / sigma.clamp(min=1e-3)[:, None, None]) ** 2)
    kernels = soften @ disk @ soften
    kernels = kernels / kernels.sum(dim=(1, 2), keepdim=True)
    padded = rearrange(F.pad(images, [reach] * 4, mode="reflect"), "b c h w -> c b h w")
    return rearrange(F.conv2d(padded, kernels[:, None], groups=len(images)), "c b h w -> b c h w")
