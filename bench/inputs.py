"""Synthetic images with a camera's noise, which compress as real ones do."""

import numpy as np

from icvit.commands.shards import shards

DISTINCT_IMAGES = 16  # the others are links to these, so every contender reads from the page cache


def camera_like(shape, seed):
    """12-bit blobs with shot noise."""
    rng = np.random.default_rng(seed)
    y, x = np.ogrid[: shape[-2], : shape[-1]]
    return rng.poisson(100 + 1500 * (np.sin(y / 17 + seed) * np.cos(x / 23)).clip(0) ** 2, shape).astype(np.uint16)


def write_images(folder, count, shape, suffix=".npy", write=np.save):
    """In two classes, which are subfolders."""
    paths = [folder / "ab"[number % 2] / f"{number}{suffix}" for number in range(count)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if number < DISTINCT_IMAGES:
            write(path, camera_like(shape, number))
        else:
            path.hardlink_to(paths[number % DISTINCT_IMAGES])
    return paths


def images_and_shards(folder, count, shape):
    """The same images as a folder of uncompressed arrays, for peers, and as shards."""
    write_images(folder / "images", count, shape)
    return str(folder / "images"), shards(folder / "images", folder / "shards", axes="CYX").address
