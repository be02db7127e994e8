"""The images that `icvit predict` maps: files, which are read in strips, or the samples of a shard folder."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from icvit.data.shards import Source
from icvit.errors import UserError
from icvit.inference.tiling import Scene
from icvit.packing.entries import Entry, digest
from icvit.packing.options import Options
from icvit.packing.origins import File, blaming
from icvit.packing.placement import Placement
from icvit.packing.plan import each_plane
from icvit.packing.reader import Window, open_images
from icvit.packing.survey import common_layout, survey

BLOCK_BYTES = 2**28  # that are read from a file at a time
MOST_BLOCK_ROWS = 1024  # the largest usual tile


@dataclass(frozen=True)
class ListedScene:
    """What is known of an image before its pixels are read."""

    id: str
    shape: tuple[int, int]
    nodata: float | None
    may_lack_pixels: bool  # through nodata or NaN
    placement: Placement
    files: list[Path]
    stamp: str  # changes with its pixels
    open: Callable[[], AbstractContextManager[Scene]]


def list_files(entries: Sequence[Entry], options: Options) -> tuple[list[ListedScene], list[str]]:
    """Each series and plane of each image, and the names of their channels. A file that does not fit is refused now."""
    entries = list({entry.origins: entry for entry in entries}.values())  # a table of cells lists a field many times
    found = survey(entries, options, None)
    for entry in entries:
        if problem := entry.fault or found.failures.get(entry.origins):
            raise UserError(problem)
    layout, scenes = common_layout(entries, found, options), []
    if layout is None:
        raise UserError("There are no images to map. Check --data.")
    for entry in entries:
        files = [Path(origin.path) for origin in entry.origins if isinstance(origin, File)]
        stamp = digest([origin.stamp() for origin in entry.origins], options.axes, options.reduce, options.nodata)
        for series, header in enumerate(found.headers[entry.origins]):
            with blaming(entry.origins[0]):
                channels = layout.channel_order(entry, header)
            for plane, suffix in each_plane(header):
                scenes.append(
                    ListedScene(
                        entry.id + suffix,
                        (header.height, header.width),
                        header.nodata,
                        header.nodata is not None or np.dtype(header.floats or header.dtype).kind == "f",
                        header.placement,
                        files,
                        digest(stamp, series, plane, channels),
                        partial(_open_file, entry, options, series, dict(plane), list(channels)),
                    )
                )
    return scenes, layout.names


@contextmanager
def _open_file(
    entry: Entry, options: Options, series: int, plane: dict[str, int], channels: list[int]
) -> Iterator[Scene]:
    with open_images(entry.origins, options) as images:
        image, header = images[series], images[series].header

        def read(rows: slice) -> np.ndarray:
            pixels = image.read(plane, Window(rows.start, 0, rows.stop - rows.start, header.width))
            return pixels if channels == list(range(len(pixels))) else pixels[channels]

        fitting = BLOCK_BYTES // (
            header.width * len(header.channels) * np.dtype(header.floats or header.dtype).itemsize
        )
        block = min(MOST_BLOCK_ROWS, 1 << max(1, fitting).bit_length() - 1)  # a power of two, as tiles are
        yield Scene(header.height, header.width, read, header.nodata, block)


def list_samples(source: Source, names: Sequence[str]) -> list[ListedScene]:
    """With the channels of these `names`."""
    channels, floats = source.channel_indices(names), np.dtype(source.manifest.dtype).kind == "f"

    @contextmanager
    def open_sample(shard: int, slot: int) -> Iterator[Scene]:
        yield Scene.of(source.read_valid(shard, slot, channels))

    scenes, fingerprint = [], source.fingerprint
    for row in itertools.chain.from_iterable(part.to_pylist() for part in source.table().to_batches()):
        nodata = None if row["nodata"] is None or np.isnan(row["nodata"]) else row["nodata"]
        size, transform = (row.get("pixel_size_y"), row.get("pixel_size_x")), row.get("transform")
        placement = Placement(
            size if size[0] else None, row.get("pixel_unit"), row.get("crs"), transform and tuple(transform)
        )
        shape, stamp = (row["height"], row["width"]), digest(fingerprint, row["row"])
        opener = partial(open_sample, row["shard"], row["slot"])
        scenes.append(ListedScene(row["id"], shape, nodata, floats or nodata is not None, placement, [], stamp, opener))
    return scenes
