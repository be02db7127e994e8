"""Whole images, unaugmented, as a model takes them: for embedding and scoring, by a command or from Python."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icvit.data.scaling import Normalization, standardize
from icvit.data.shards import Channel
from icvit.errors import require

MAX_BATCH_PIXELS = 2**26  # as stored, before resizing

Fit = Literal["pad", "crop", "squeeze"]
Interpolation = Literal["bicubic", "bilinear"]


class Inputs(NamedTuple):
    planes: Tensor  # (B, C, H, W), scaled
    levels: Tensor  # (B, C, L): how bright each plane was; L is 0 for a scaling that has no levels


def fit_square(images: Tensor, size: int, fit: Fit, interpolation: Interpolation, span: int | None = None) -> Tensor:
    """(B, C, H, W) -> (B, C, size, size).

    pad resizes the long side and puts the image in the centre of zeros, crop resizes the short side and takes the
    centre, and squeeze resizes both. Given a `span`, so many pixels become `size`, whatever the image's own sides.
    """
    shape = list(images.shape[-2:])
    whole = span or (max(shape) if fit == "pad" else min(shape))
    resized = [size, size] if fit == "squeeze" and not span else [max(1, size * side // whole) for side in shape]
    if resized[1] == 1 < resized[0]:  # torch's antialiasing fills a single column with its first value
        return fit_square(images.mT, size, fit, interpolation, span).mT
    if resized != shape:
        images = F.interpolate(images, resized, mode=interpolation, antialias=True)
    top, left = (round((size - side) / 2) for side in resized)  # a negative margin crops
    return F.pad(images, [left, size - resized[1] - left, top, size - resized[0] - top])


def pad_with(window: np.ndarray, size: int, value: float) -> np.ndarray:
    """(..., h, w) -> (..., size, size), filled up below and to the right."""
    if window.shape[-2:] == (size, size):
        return window
    padded = np.full((*window.shape[:-2], size, size), value, window.dtype)
    padded[..., : window.shape[-2], : window.shape[-1]] = window
    return padded


def batch_slices(pixels: Iterable[int], batch_size: int) -> Iterator[slice]:
    """Batches of up to `batch_size` images, and fewer where they hold many `pixels`."""
    start, end, held = 0, 0, 0
    for count in pixels:
        if end > start and (end - start == batch_size or held + count > MAX_BATCH_PIXELS):
            yield slice(start, end)
            start, held = end, 0
        end, held = end + 1, held + count
    yield slice(start, end)


@dataclass(frozen=True)
class Preprocessing:
    """Scaling, which runs in loader workers, and then resizing, which runs on the device."""

    normalize: Normalization
    statistics: Sequence[Channel] | None  # None scales each plane by its own
    size: int
    fit: Fit
    interpolation: Interpolation
    nodata: float | None = None  # marks missing pixels, as NaN does
    span: int | None = None  # the stored pixels that `size` covers, for a model that needs all images at one scale

    def scale(self, images: Sequence[np.ndarray | Tensor]) -> list[Inputs]:
        """(C, H, W) each, in stored units -> stacks of neighbours that have one size."""
        return [self._scale(list(same)) for _, same in itertools.groupby(images, key=np.shape)]

    def resize(self, stacks: Sequence[Inputs]) -> Inputs:
        height, width = max((stack.planes.shape[2:] for stack in stacks), key=max)
        require(
            max(height, width) <= (self.span or math.inf),
            f"These weights measure images of up to {self.span} pixels a side, and one has {height} x {width}. "
            "Cut it with `icvit shards --crop` or `--tile`, or give input.fit=pad if shrinking it does no harm.",
        )
        planes = [fit_square(stack.planes, self.size, self.fit, self.interpolation, self.span) for stack in stacks]
        return Inputs(torch.cat(planes), torch.cat([stack.levels for stack in stacks]))

    def _scale(self, images: Sequence[np.ndarray | Tensor]) -> Inputs:
        stack, scaled = np.empty((len(images), *images[0].shape), np.float32), []
        for planes, image in zip(stack, images, strict=True):
            copy_valid(image, self.nodata, planes)
            scaled.append(standardize(planes, self.statistics, self.normalize))
        _, gains, levels = (torch.from_numpy(np.stack(part)) for part in zip(*scaled, strict=True))
        inputs = Inputs(torch.from_numpy(stack), levels)
        if all(isinstance(image, Tensor) and image.requires_grad for image in images):
            # Adds 0, and gives the caller's pixels their gradient. What was measured of a plane counts as constant.
            given = torch.stack([torch.as_tensor(image) for image in images]).float().cpu()
            inputs.planes.add_((given - given.detach()).nan_to_num(0) * gains[..., None, None])
        return inputs


def copy_valid(image: np.ndarray | Tensor, nodata: float | None, out: np.ndarray | None = None) -> np.ndarray:
    """A copy in float32, with NaN for `nodata` and for the pixels that a masked array hides."""
    pixels = image.detach().cpu().float().numpy() if isinstance(image, Tensor) else image
    out = np.empty(pixels.shape, np.float32) if out is None else out
    with np.errstate(over="ignore"):  # the least float64 is a usual nodata, and becomes infinite
        out[:] = pixels
        if nodata is not None:
            out[out == np.float32(nodata)] = math.nan
    if np.ma.is_masked(pixels):
        out[np.ma.getmaskarray(pixels)] = math.nan
    return out
