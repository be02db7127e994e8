"""Training examples for segmentation: windows of images, each with the same window of its label raster."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from icvit.console import say
from icvit.data.images import pad_with
from icvit.data.loader import TrainingSamples
from icvit.data.order import SampleAddress
from icvit.data.shards import UNLABELLED, Source
from icvit.errors import UserError, listed, require
from icvit.targets.train_labels import Example, TrainLabels

KEPT_BYTES = 2**27  # a train split that decodes to less stays in each worker's memory
MOST_WINDOWS = 256  # in an image that is decoded anew for each of them
GUESSES = 8  # at a labelled pixel, before all are listed


def label_rasters(source: Source, rows: pa.Table, names: Sequence[str]) -> Iterator[np.ndarray]:
    """(H, W) for each row: places in `names`, which may be those of a model that was trained on other shards."""
    assert source.manifest.target
    values = [str(value) for value in source.manifest.target.values]
    places = np.array([*(names.index(value) if value in names else len(names) for value in values), UNLABELLED])
    for row in rows.select(["shard", "slot", "id"]).to_pylist():
        stored = source.read_target(row["shard"], row["slot"])
        labels = stored if values == list(names) else places[stored]
        if labels.max() == len(names):
            raise UserError(
                f"{source.name}: the class {values[stored.flat[labels.argmax()]]} of '{row['id']}' is absent from "
                "training. Correct the raster, or pack it with that value as --ignore."
            )
        yield labels


class TrainWindows(TrainLabels):
    """A window lies at random around a labelled pixel, so sparse labels waste no step."""

    def __init__(self, source: Source, rows: pa.Table, classes: list[str]) -> None:
        self.source, self.classes, self.span = source, classes, None
        pixels = np.multiply(rows["height"], rows["width"], dtype=np.int64)
        self.keeps, self.largest = pixels.sum() * (4 * len(source.channel_names) + 2) <= KEPT_BYTES, pixels.max()
        self.pixel_sizes = _pixel_sizes(rows)
        self.images: dict[SampleAddress, np.ndarray] = {}
        self.rasters: dict[SampleAddress, np.ndarray] = {}

    def check(self, size: int) -> None:
        require(
            self.keeps or self.largest <= MOST_WINDOWS * size**2,
            f"{self.source.name} has images of {self.largest:,} pixels, and each window of {size} x {size} would "
            f"decode a whole one. Pack it with --tile {4 * size}.",
        )
        target = self.source.manifest.target
        assert target
        if absent := [str(value) for value, count in zip(target.values, target.pixels, strict=True) if not count]:
            say(f"No train pixel of {self.source.name} has the class {listed(absent)}, so maps will never show it.")

    def example(
        self,
        samples: TrainingSamples,
        sample: SampleAddress,
        channels: Sequence[int],
        size: int,
        rng: np.random.Generator,
    ) -> Example:
        labels = self._raster(samples, sample)
        corner = _labelled_pixel(labels, rng) - rng.integers(size, size=2)
        top, left = np.clip(corner, 0, np.maximum(np.array(labels.shape) - size, 0))
        rows, columns = slice(top, top + size), slice(left, left + size)
        if self.keeps:
            if sample not in self.images:
                self.images[sample] = samples.pixels(sample, range(len(self.source.channel_names)))
            window = self.images[sample][channels, rows, columns]
        else:
            window = samples.pixels(sample, channels)[:, rows, columns].copy()
        planes, truth = pad_with(window, size, np.nan), pad_with(labels[rows, columns], size, UNLABELLED)
        truth = np.where(np.isnan(planes).all(axis=0), UNLABELLED, truth)
        return Example(planes, samples.scale(planes, sample.source, channels), truth)

    def _raster(self, samples: TrainingSamples, sample: SampleAddress) -> np.ndarray:
        if sample in self.rasters:
            return self.rasters[sample]
        with samples.noting_damage(sample):
            labels = samples.sources[sample.source].read_target(sample.shard, sample.slot).astype(np.int16)
        if self.keeps:
            self.rasters[sample] = labels
        return labels


def _pixel_sizes(rows: pa.Table) -> dict[str, list[float]] | None:
    """None unless every image states its own. North to south, a degree is equally long everywhere."""
    if "pixel_unit" not in rows.column_names or rows["pixel_unit"].null_count:
        return None
    ends = rows.group_by("pixel_unit").aggregate([("pixel_size_y", "min"), ("pixel_size_y", "max")])
    return {row["pixel_unit"]: [row["pixel_size_y_min"], row["pixel_size_y_max"]] for row in ends.to_pylist()}


def _labelled_pixel(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(y, x), any as likely as another."""
    places = rng.integers(labels.size, size=GUESSES)
    places = places[labels.flat[places] != UNLABELLED]
    place = places[0] if len(places) else rng.choice(np.flatnonzero(labels != UNLABELLED))
    return np.array(np.unravel_index(place, labels.shape))
