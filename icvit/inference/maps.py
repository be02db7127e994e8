"""A class for every pixel of whole images."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from torch import Tensor

from icvit.data.images import Inputs
from icvit.data.shards import UNLABELLED
from icvit.errors import require
from icvit.inference.config import OVERLAP
from icvit.inference.encoders.base import Encoder
from icvit.inference.tiling import Scene, Strip, blend

BATCH_PIXELS = {"cpu": 2**16, "cuda": 2**22}  # the decoder has dozens of values for each


def label_strips(
    model: Encoder,
    scenes: Iterable[Scene],
    pixels: int,
    overlap: float = OVERLAP,
    logits: Callable[[Inputs], Tensor] | None = None,
) -> Iterator[tuple[Scene, np.ndarray]]:
    """(rows, width) of each scene from the top down: places among the classes, or -1 where the scene has no data.

    The scenes have about so many `pixels` in all. `logits` takes the place of the model's own head.
    """
    size, planes = model.size, len(model.channels)
    head, windows = logits or model.pixel_logits, pixels / (size * (1 - overlap)) ** 2

    def forward(batch: list[np.ndarray]) -> Tensor:
        inputs = model.inputs(model.preprocessing.scale(batch))
        return model.compute(lambda: {"logits": head(inputs)}, int(windows * planes))["logits"].float()

    most = max(1, BATCH_PIXELS.get(model.device.type, BATCH_PIXELS["cpu"]) // size**2)
    for strip in blend(scenes, forward, size, min(model.batch_size(planes), most), overlap):
        yield strip.scene, _labels(strip)


def _labels(strip: Strip) -> np.ndarray:
    if not len(strip.values):
        return np.full(strip.missing.shape, UNLABELLED, np.int16)
    best, places = strip.values.max(dim=0)
    require(best.isfinite().all(), "The predictions are not all finite. Try precision=fp32.")
    return np.where(strip.missing, UNLABELLED, places.short().cpu().numpy())


def whole_maps(strips: Iterable[tuple[Scene, np.ndarray]]) -> Iterator[np.ndarray]:
    """(H, W) for each scene, as soon as it is whole."""
    parts = []
    for scene, labels in strips:
        parts.append(labels)
        if sum(map(len, parts)) == scene.height:
            yield np.concatenate(parts)
            parts = []


def packed_scenes(model: Encoder, rows: pa.Table) -> Iterator[Scene]:
    """`rows` of the model's source."""
    channels = model.source.channel_indices(model.channels)
    for shard, slot in zip(rows["shard"].to_pylist(), rows["slot"].to_pylist(), strict=True):
        yield Scene.of(model.source.read_valid(shard, slot, channels), model.nodata)


def pixels_in(rows: pa.Table) -> int:
    return int(np.multiply(rows["height"], rows["width"], dtype=np.int64).sum())


def class_values(names: Sequence[str], nodata: float | None) -> tuple[np.ndarray, int]:
    """What a map holds for each class and, last, for no data; and that value.

    It is the image's own `nodata`, unless that is a class or no whole number.
    """
    values = [int(name) for name in names]
    if nodata is None or nodata in values or not float(nodata).is_integer() or not -(2**31) <= nodata < 2**31:
        nodata = next(top for top in (2**8 - 1, 2**16 - 1, 2**32 - 1) if top > max(values))
    ends = min(*values, int(nodata)), max(*values, int(nodata))
    kinds = (np.uint8, np.uint16, np.int16, np.int32, np.uint32)
    dtype = next(kind for kind in kinds if np.iinfo(kind).min <= ends[0] and ends[1] <= np.iinfo(kind).max)
    return np.array([*values, int(nodata)], dtype), int(nodata)
