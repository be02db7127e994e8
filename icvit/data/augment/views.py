"""Augmented views. Loader workers draw a row of parameters per view; the training device renders whole batches.

Cropping, antialiased resizing, flipping and blurring are all linear along each axis. So a view is
`rows @ plane @ columns.T`, two small matrix products, whatever its box and whatever the image's size.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from icvit.compiler import compilable
from icvit.ranges import Interval, NonNegative, Share

CROP_ATTEMPTS = 10


@dataclass
class AugmentConfig:
    aspect: Interval = (0.75, 4 / 3)  # width over height of a crop
    flips: bool = True  # horizontal
    turns: bool = True  # vertical flips and quarter turns: cells and fields have no up
    blur_sigma: Interval = (0.1, 2.0)  # in pixels of the view
    jitter: Share = 0.8  # chance of the three intensity changes below; none of them clips
    brightness: Share = 0.0  # multiplies stored values by U(1 - x, 1 + x)
    contrast: Share = 0.4  # multiplies the distance to the view's mean by U(1 - x, 1 + x)
    shift: NonNegative = 0.4  # adds U(-x, x) standard deviations


class Views(NamedTuple):
    """The parameters of V views of each of B images."""

    boxes: Tensor  # (B, V, 4): top, left, height, width
    flips: Tensor  # (B, V, 3): upside down, left to right, then transposed
    blur: Tensor  # (B, V): sigma, or 0
    intensity: Tensor  # (B, V, C, 3): contrast, gain, offset


def draw_views(
    rng: np.random.Generator,
    sizes: np.ndarray,
    zeros: np.ndarray,
    area: tuple[float, float],
    blur_chances: list[float],
    config: AugmentConfig,
    of_aspect: float = math.inf,
) -> Views:
    """One view per blur chance, for images of `sizes` (B, 2) whose stored 0 lies at `zeros` (B, C).

    `area` is a share of the largest part of the image that is at most `of_aspect` times as long as it is wide.
    """
    shape = (len(sizes), len(blur_chances))
    whole = np.minimum(sizes.prod(axis=1), of_aspect * sizes.min(axis=1) ** 2)
    boxes = _draw_boxes(rng, sizes, len(blur_chances), np.outer(whole, area), config.aspect)
    flips = (rng.random((*shape, 3)) < 0.5) & [config.turns, config.flips or config.turns, config.turns]
    blur = rng.uniform(*config.blur_sigma, shape) * (rng.random(shape) < blur_chances)
    jittered = rng.random((*shape, 1)) < config.jitter
    contrast, gain, shift = rng.uniform(-1, 1, (3, *shape, zeros.shape[1])) * jittered
    gain = 1 + gain * config.brightness
    offset = (1 - gain) * zeros[:, None] + shift * config.shift
    intensity = np.stack([1 + contrast * config.contrast, gain, offset], axis=-1)
    return Views(*(torch.from_numpy(values) for values in (boxes, flips, blur, intensity)))


def _draw_boxes(
    rng: np.random.Generator, sizes: np.ndarray, views: int, areas: np.ndarray, aspect: tuple[float, float]
) -> np.ndarray:
    """Random resized crops: the first attempt that fits, else the largest central box of an allowed aspect."""
    shape = (len(sizes), views, CROP_ATTEMPTS, 1)
    limit = sizes[:, None, None, :]
    least, most = areas.T[..., None, None, None]
    pixels = rng.uniform(least, most, shape)
    ratio = np.exp(rng.uniform(math.log(aspect[0]), math.log(aspect[1]), shape))
    attempts = np.sqrt(pixels * ratio ** np.array([-1, 1])).round()  # (B, V, attempts, 2)
    fits = ((attempts >= 1) & (attempts <= limit)).all(axis=-1, keepdims=True)
    first = np.take_along_axis(attempts, fits.argmax(axis=2, keepdims=True), axis=2)[:, :, 0]
    central = np.minimum(sizes, (sizes[:, ::-1] * [1 / aspect[0], aspect[1]]).round().clip(min=1))[:, None]
    found = fits.any(axis=2)
    extent = np.where(found, first, central)
    slack = sizes[:, None] - extent
    corner = np.floor(np.where(found, rng.random(extent.shape) * (slack + 1), slack / 2))
    return np.concatenate([corner, extent], axis=-1)


@compilable(planes=(0, 1, 2, 3), views=(0, 2))
def render(planes: Tensor, views: Views, size: int) -> Tensor:
    """(B, C, H, W) -> (B, V, C, size, size). Padding below and right of an image is never read."""
    with torch.autocast(planes.device.type, enabled=False):  # bf16 cannot tell 4001 from 4007
        boxes, sigma = views.boxes.to(planes.dtype), views.blur.to(planes.dtype)
        blur = _blur_matrix(sigma, size)
        rows = blur @ _resize_matrix(boxes[..., 0], boxes[..., 2], views.flips[..., 0], planes.shape[-2], size)
        columns = blur @ _resize_matrix(boxes[..., 1], boxes[..., 3], views.flips[..., 1], planes.shape[-1], size)
        strips = rows.flatten(1, 2) @ planes.transpose(1, 2).flatten(2)  # (B, V size, C W)
        strips = strips.unflatten(1, (-1, size)).unflatten(3, (planes.shape[1], -1)).transpose(2, 3)
        images = (strips.flatten(2, 3) @ columns.mT).unflatten(2, (-1, size))
        images = torch.where(views.flips[..., 2, None, None, None], images.mT, images)
        contrast, gain, offset = views.intensity.to(planes.dtype)[..., None, None].unbind(dim=3)
        mean = images.mean(dim=(-2, -1), keepdim=True)
        return torch.addcmul(gain * (1 - contrast) * mean + offset, images, gain * contrast)


def flip(labels: Tensor, flips: Tensor) -> Tensor:
    """Label rasters (B, S, S), turned as `render` turns whole images that have these `flips` (B, 3)."""
    upside_down, mirrored, transposed = flips[..., None, None].unbind(dim=1)
    labels = torch.where(upside_down, labels.flip(1), labels)
    labels = torch.where(mirrored, labels.flip(2), labels)
    return torch.where(transposed, labels.mT, labels)


def _resize_matrix(start: Tensor, length: Tensor, flip: Tensor, source: int, size: int) -> Tensor:
    """Antialiased bicubic weights from `length` pixels at `start` to `size` pixels: (..., size, source)."""
    start, length = start[..., None, None], length[..., None, None]
    outputs = torch.arange(size, dtype=start.dtype, device=start.device)[:, None] + 0.5
    inputs = torch.arange(source, dtype=start.dtype, device=start.device) + 0.5 - start
    scale = length / size
    centres = torch.where(flip[..., None, None], size - outputs, outputs) * scale
    stretch = scale.clamp(min=1)  # shrinking widens the kernel, which is the antialiasing
    inputs = torch.where((inputs > 0) & (inputs < length), inputs / stretch, torch.inf)  # outside the box: weight 0
    distance = (inputs - centres / stretch).abs_()
    # Keys' cubic with a = -1/2, as its two pieces: `outer` is 0 from distance 2 on, and `inner` from distance 1.
    outer, inner = (2 - distance).clamp_(min=0), (1 - distance).clamp_(min=0)
    weights = outer.square().mul_(1 - outer).mul_(-0.5) + inner.square().mul_(1 - 2 * inner)
    return weights / weights.sum(dim=-1, keepdim=True)


def _blur_matrix(sigma: Tensor, size: int) -> Tensor:
    """A Gaussian blur cut at 3 sigma, with a mirrored border: (...) -> (..., size, size)."""
    sigma = sigma[..., None].clamp(min=1e-3)
    offsets = torch.arange(-2 * size, 2 * size + 1, device=sigma.device)
    kernel = torch.exp(-0.5 * (offsets / sigma).square()) * (offsets.abs() <= (3 * sigma).round().clamp(max=size - 1))
    kernel = kernel / kernel.sum(dim=-1, keepdim=True)
    # windows[a, b] is the kernel at offset a + b - 2 size. Pixel j reaches output i directly and by either mirror.
    windows = kernel.unfold(-1, size, 1)
    direct = windows[..., size + 1 : 2 * size + 1, :].flip(-2)  # j - i
    top, bottom = windows[..., 2 * size : 3 * size, :], windows[..., 2 : size + 2, :]  # i + j, i + j - 2 (size - 1)
    direct[..., 1:] += top[..., 1:]
    direct[..., :-1] += bottom[..., :-1]
    return direct
