import itertools
from pathlib import Path

import numpy as np
import pytest
import tifffile

from icvit.commands.shards import shards


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ICVIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def pack():
    """`shards` in this process, into a new folder unless one is named."""
    numbers = itertools.count()
    return lambda source, out=None, **options: shards(source, out or f"out{next(numbers)}", workers=0, **options)


@pytest.fixture
def noise():
    rng = np.random.default_rng(0)
    return lambda *shape, dtype="uint16": rng.integers(1, 4096 if dtype != "uint8" else 256, shape).astype(dtype)


@pytest.fixture
def save(noise):
    """Write a TIFF with its axes stated, and return its pixels."""

    def save(path, pixels=None, axes=None, **options):
        pixels = noise(2, 6, 7) if pixels is None else pixels
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        metadata = {"axes": axes or "CYX"[-pixels.ndim :]} | options.pop("metadata", {})
        tifffile.imwrite(path, pixels, metadata=metadata, **{"photometric": "minisblack"} | options)
        return pixels

    return save


@pytest.fixture
def images():
    """All samples of a source by id, in the order of the listing."""

    def images(source):
        channels = source.channel_indices(None)
        return {row["id"]: source.read(row["shard"], row["slot"], channels) for row in source.table().to_pylist()}

    return images


@pytest.fixture
def only_image(pack, images):
    def only_image(source, **options):
        (image,) = images(pack(source, **options)).values()
        return image

    return only_image
