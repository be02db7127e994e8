"""Checking and measuring the images that a program hands over."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from icvit.data.images import copy_valid
from icvit.data.moments import Moments, valid_values
from icvit.data.shards import Channel
from icvit.errors import require
from icvit.weights.units import other_units

Image = np.ndarray | Tensor  # (C, H, W)
Batch = Image | Sequence[Image]  # (B, C, H, W), or images of any sizes

JUDGED_IMAGES, JUDGED_SIDE = 16, 128  # units are judged by about so many images, and pixels a side


def as_images(batch: Batch, channels: Sequence[str]) -> list[Image]:
    """Each is (C, H, W), with these `channels` or, if there are none, with equally many."""
    require(len(batch), "There are no images to embed.")
    images = [image if isinstance(image, Tensor) else np.asanyarray(image) for image in batch]
    for shape in {tuple(image.shape) for image in images}:
        require(len(shape) == 3, "Give images as (B, C, H, W), or as a list of (C, H, W). For one image, give [image].")
        count, height, width = shape
        require(
            channels or height == width or (count != height and width >= min(count, height)),
            f"An image has the shape {shape}, which looks like (H, W, C). Give (C, H, W), as numpy.moveaxis(image, -1, "
            f"0) does. If it does have {count} channels, name them with channels=[...].",
        )
        require(
            count == (len(channels) or len(images[0])),
            f"The model expects {len(channels) or len(images[0])} channels ({', '.join(channels) or 'unnamed'}), and "
            f"an image has the shape {shape}. Give (C, H, W), or name the image's channels with channels=[...].",
        )
    return images


def require_units(images: Sequence[Image], trained: Sequence[Channel], dtype: str, nodata: float | None) -> bool:
    """Refuse images that were rescaled since the `trained` statistics were measured on `dtype`.

    False if they have too little data to tell.
    """
    some = []
    for image in images[:: -(-len(images) // JUDGED_IMAGES)]:
        rows, columns = (max(1, side // JUDGED_SIDE) for side in image.shape[1:])
        some.append(copy_valid(image[:, ::rows, ::columns], nodata))
    given = images[0].dtype.name if isinstance(images[0], np.ndarray) else str(images[0].dtype).removeprefix("torch.")
    if "int" not in given:  # whole numbers that are held as floats have not been divided
        given = "float32" if any((image % 1 > 0).any() for image in map(np.nan_to_num, some)) else "int64"
    seen = measure(some, [channel.name for channel in trained])
    cause = other_units(seen, given, trained, dtype)
    require(not cause, f"{cause} Give the images as they were stored, or say how to scale them with stats=.")
    return any(channel.std for channel in seen)


def measure(images: Sequence[Image], names: Sequence[str], nodata: float | None = None) -> list[Channel]:
    """Each channel's statistics over its valid pixels, an image at a time."""
    moments = [Moments() for _ in names]
    for image in images:
        for channel, plane in zip(moments, copy_valid(image, nodata), strict=True):
            channel.add(valid_values(plane, None))
    return [Channel(name, *channel.summary()) for name, channel in zip(names, moments, strict=True)]
