"""Images of any sizes as one tensor, from which their views are rendered."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from icvit.data.augment.views import Views, render


class Oversized(NamedTuple):
    """Images of one size that would make the canvas too large for all the others."""

    places: Tensor  # (n,), in the batch
    planes: Tensor  # (n, C, H, W)


def shrink(planes: np.ndarray, factor: int) -> np.ndarray:
    """(C, H, W) -> the means of whole squares of `factor` pixels. Strided sums are far faster than `mean`."""
    if factor <= 1:
        return planes
    height, width = (side - side % factor for side in planes.shape[1:])
    rows = planes[:, 0:height:factor] + planes[:, 1:height:factor]
    for offset in range(2, factor):
        rows += planes[:, offset:height:factor]
    sums = rows[..., 0:width:factor] + rows[..., 1:width:factor]
    for offset in range(2, factor):
        sums += rows[..., offset:width:factor]
    sums *= 1 / factor**2
    return sums


def pad_and_stack(images: Sequence[np.ndarray], view_size: int) -> tuple[Tensor, list[Oversized]]:
    """Images of (C, H, W) -> (B, C, H, W), each in the top left corner of a canvas of zeros, and those left off it."""
    sizes = np.array([image.shape[1:] for image in images])
    if (sizes == sizes[0]).all():
        return torch.from_numpy(np.stack(images)), []
    fits = (sizes <= np.maximum(4 * view_size, 2 * np.quantile(sizes, 0.5, axis=0, method="lower"))).all(axis=1)
    largest = sizes[fits].max(axis=0, initial=1)
    step = 2 ** (np.log2(largest).astype(int) - 3).clip(min=0)  # few shapes, as each is a CUDA graph; at most 1/8 more
    canvas = np.zeros((len(images), len(images[0]), *(largest + -largest % step)), np.float32)
    left_off = defaultdict(list)
    for place, image in enumerate(images):
        if fits[place]:
            canvas[place, :, : image.shape[1], : image.shape[2]] = image
        else:
            left_off[image.shape].append(place)
    stacks = [(torch.tensor(places), np.stack([images[place] for place in places])) for places in left_off.values()]
    return torch.from_numpy(canvas), [Oversized(places, torch.from_numpy(stack)) for places, stack in stacks]


def render_batch(canvas: Tensor, oversized: Sequence[Oversized], views: Views, size: int, dtype: torch.dtype) -> Tensor:
    """(B, C, H, W) -> (B, V, C, size, size)."""
    rendered = render(canvas.to(dtype), views, size)
    for places, planes in oversized:
        rendered[places] = render(planes.to(dtype), Views(*(part[places] for part in views)), size)
    return rendered
