"""Which samples the images are cut into, and which shard each goes to."""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from icvit.errors import UserError, require
from icvit.packing import limits
from icvit.packing.entries import Entry
from icvit.packing.options import SPLITS, Options
from icvit.packing.reader import Header, Window
from icvit.packing.survey import Layout, Survey

SHARD_SAMPLES = 4096
SHARD_BYTES = 256_000_000  # before compression
BLOCK_BYTES = 32_000_000  # neighbouring tiles and crops are read together, up to this much
FIELD_BYTES = 256_000_000  # the same for objects, so that a field of any camera is read in one go
SMALL_PLANE_BYTES, MANY_PLANES = 4096, 8  # a member's header and padding take about 770 bytes
SHARED_MEMBER_BYTES = 8192  # to decode so many takes little longer than to decode none


class Sample(NamedTuple):
    row: int
    entry: Entry
    suffix: str
    series: int
    plane: tuple[tuple[str, int], ...]
    window: Window
    channels: tuple[int, ...]
    block: tuple[int, int]  # which part of the image it is read with
    files: tuple[int, ...]  # the identities of its origins

    @property
    def id(self) -> str:
        return self.entry.id + self.suffix

    @property
    def reading(self) -> object:
        """Equal for samples that one read of the files serves."""
        return self.entry.origins, self.entry.raster, self.series, self.plane, self.block


@dataclass
class Plan:
    samples: list[Sample] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)  # by id
    left_out: Counter[str] = field(default_factory=Counter)  # by reason


def plan_samples(
    entries: Sequence[Entry], found: Survey, layout: Layout | None, options: Options, first_row: int
) -> Plan:
    plan = Plan(left_out=found.left_out.copy())
    for entry in entries:
        if problem := entry.fault or found.failures.get(entry.origins):
            plan.problems[entry.id] = problem
        elif layout and (headers := found.headers[entry.origins]):
            try:
                files = found.files[entry.origins]
                samples = list(_cut(entry, files, headers, layout, options, first_row + len(plan.samples)))
            except UserError as error:
                plan.problems[entry.id] = f"{entry.origins[0]}: {error}"
                continue
            plan.samples += samples
            if not samples:
                plan.left_out["crops that reach past the edge of their image"] += 1
    return plan


def _cut(
    entry: Entry, files: tuple[int, ...], headers: Sequence[Header], layout: Layout, options: Options, first_row: int
) -> Iterator[Sample]:
    rows = itertools.count(first_row)
    for series, header in enumerate(headers):
        channels = layout.channel_order(entry, header)
        pixel_bytes = len(header.channels) * np.dtype(layout.dtype).itemsize
        _check_size(header, pixel_bytes, options, first_row)
        for plane, marks in each_plane(header):
            for window in _windows(entry, header, options):
                suffix = marks + (f"#y{window.y}x{window.x}" if options.tile else "")
                block = _block(window, header, pixel_bytes, FIELD_BYTES if entry.mask else BLOCK_BYTES)
                yield Sample(next(rows), entry, suffix, series, plane, window, channels, block, files)


def each_plane(header: Header) -> Iterator[tuple[tuple[tuple[str, int], ...], str]]:
    """A place along each of the header's `planes`, and what the id of that series and plane ends with."""
    for plane in itertools.product(*([(axis, index) for index in range(size)] for axis, size in header.planes)):
        marks = header.part, *(f"{axis.lower()}{index}" for axis, index in plane)
        yield plane, "".join(f"#{mark}" for mark in marks if mark)


def _check_size(header: Header, pixel_bytes: int, options: Options, earlier_samples: int) -> None:
    side = options.tile or options.crop or max(header.height, header.width)
    height, width = min(side, header.height), min(side, header.width)
    require(
        height * width * pixel_bytes <= limits.DECODED_BYTES,
        f"a sample of {len(header.channels)} x {height} x {width} is above the limit of {limits.DECODED_BYTES >> 20} "
        "MiB. Pass --tile, such as --tile 256.",
    )
    tiles = math.ceil(header.height / side) * math.ceil(header.width / side) if options.tile else 1
    require(
        earlier_samples + tiles * math.prod(size for _, size in header.planes) <= limits.SAMPLES,
        f"it takes the set above the limit of {limits.SAMPLES:,} samples. Use larger tiles, or pack several sets.",
    )


def _windows(entry: Entry, header: Header, options: Options) -> list[Window]:
    if options.crop and entry.centre:
        y, x = entry.centre
        require(
            0 <= y <= header.height and 0 <= x <= header.width,
            f"the centre x={x}, y={y} is outside its {header.width} x {header.height} pixels. Give centres in pixels.",
        )
        crop = Window.around(entry.centre, options.crop)
        return [crop] if entry.mask or crop.within(header.height, header.width) == crop else []
    height, width = (min(options.tile or size, size) for size in (header.height, header.width))
    # The last tile of a row or column moves back to end at the edge, so that no pixel is lost and no tile is a sliver.
    ys = [*range(0, header.height - height, height), header.height - height]
    xs = [*range(0, header.width - width, width), header.width - width]
    return [Window(y, x, height, width) for y in ys for x in xs]


def _block(window: Window, header: Header, pixel_bytes: int, block_bytes: int) -> tuple[int, int]:
    """Blocks are as wide as they can be, because most files store whole rows together."""
    pixels = block_bytes // pixel_bytes
    width = min(max(pixels // window.height, window.width), header.width)
    return max(window.y, 0) // max(pixels // width, window.height), max(window.x, 0) // width


def planes_per_member(samples: Sequence[Sample], layout: Layout) -> int:
    """One, unless a set has many planes that are too small to be worth a tar header each."""
    pixels = statistics.median_low([sample.window.height * sample.window.width for sample in samples] or [0])
    channels, size = len(layout.names), pixels * np.dtype(layout.dtype).itemsize
    if channels < MANY_PLANES or not 0 < size < SMALL_PLANE_BYTES:
        return 1
    return math.ceil(channels / math.ceil(channels * size / SHARED_MEMBER_BYTES))


def plan_shards(samples: Sequence[Sample], layout: Layout, seed: int) -> Iterator[tuple[str, list[Sample]]]:
    """Each shard's split and samples. Blocks are shuffled over the shards, and the writer shuffles within each."""
    pixel_bytes = len(layout.names) * np.dtype(layout.dtype).itemsize
    for split in SPLITS:
        by_reading = defaultdict(list)
        for sample in samples:
            if sample.entry.split == split:
                by_reading[sample.reading].append(sample)
        blocks = list(by_reading.values())
        shuffled = [
            sample for index in np.random.default_rng(seed).permutation(len(blocks)) for sample in blocks[index]
        ]
        sizes = [sample.window.height * sample.window.width * pixel_bytes for sample in shuffled]
        parts = list(_even_parts(sizes))
        if parts and shuffled[0].entry.mask:
            parts = list(_whole_fields(shuffled, parts[0].stop))
        yield from ((split, shuffled[part]) for part in parts)


def _whole_fields(samples: Sequence[Sample], most: int) -> Iterator[slice]:
    """Runs of up to `most` objects that end where a field does, which would else be read for two shards."""
    start = 0
    while start + most < len(samples):
        field = samples[start + most].reading
        stop = next((n for n in range(start + most, start, -1) if samples[n - 1].reading != field), start + most)
        yield slice(start, stop)
        start = stop
    yield slice(start, None)


def _even_parts(sizes: Sequence[int]) -> Iterator[slice]:
    """As few runs as the limits of a shard allow, of about one size so that workers finish together."""
    parts = max(math.ceil(len(sizes) / SHARD_SAMPLES), math.ceil(sum(sizes) / SHARD_BYTES), 1)
    share, start, held = sum(sizes) / parts, 0, 0
    for stop, size in enumerate(sizes, 1):
        held += size
        if held >= share or stop - start == SHARD_SAMPLES or stop == len(sizes):
            yield slice(start, stop)
            start, held = stop, 0
