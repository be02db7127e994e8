"""One shard: its samples read, encoded and written, with its index and a receipt."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from icvit.data.digests import plane_digest
from icvit.data.members import checksum, encode_array
from icvit.data.moments import ChannelMoments, Moments, valid_values
from icvit.data.shards import (
    IDENTITY_SCHEMA,
    INDEX_SCHEMA,
    PIXEL_CLASSES,
    PLACEMENT_SCHEMA,
    SEPARATOR,
    TARGET_COLUMNS,
    UNLABELLED,
    USER_COLUMN_PREFIX,
    Shard,
    TargetKind,
)
from icvit.errors import UserError
from icvit.files import atomic, write_text
from icvit.packing.entries import digest
from icvit.packing.label_rasters import pixels_by_value, read_labels
from icvit.packing.masks import blanked, read_ids
from icvit.packing.options import Options
from icvit.packing.placement import Placement
from icvit.packing.plan import Sample
from icvit.packing.reader import Window, open_images
from icvit.packing.survey import Layout
from icvit.packing.tar import Tar, writing_tar


@dataclass(frozen=True)
class Encoding:
    """What all shards of a set are written with."""

    layout: Layout
    options: Options
    target_kind: TargetKind | None
    planes_per_member: int
    as_released: bool


@dataclass(frozen=True)
class ShardPlan:
    folder: Path
    name: str
    split: str
    samples: list[Sample]
    encoding: Encoding
    key: str  # a hash of everything that decides the shard's content


@dataclass
class Receipt:
    """The result of writing a shard. It is saved last, so a shard with a receipt is whole."""

    key: str
    moments: list[Moments]
    shard: Shard | None = None  # None if no sample was left
    heights: list[int] = field(default_factory=list)  # least and greatest
    widths: list[int] = field(default_factory=list)
    empty_tiles: int = 0
    problems: dict[str, str] = field(default_factory=dict)
    labelled: list[tuple[int, int]] = field(default_factory=list)  # each value of its label rasters, with its pixels

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        moments = [Moments(**channel) for channel in fields["moments"]]
        fields = fields | {"moments": moments, "shard": fields["shard"] and Shard(**fields["shard"])}
        return cls(**fields)


@dataclass
class _Tally:
    moments: ChannelMoments
    labelled: Counter[int] = field(default_factory=Counter)
    empty_tiles: int = 0
    problems: dict[str, str] = field(default_factory=dict)


class _Encoded(NamedTuple):
    sample: Sample
    members: dict[str, bytes]  # by suffix
    digests: list[int]
    about: dict[str, Any]  # columns of the index


def shard_files(folder: Path, name: str) -> tuple[Path, Path]:
    return folder / f"{name}.tar", folder / "index" / f"{name}.parquet"


def earlier_receipt(task: ShardPlan) -> Receipt | None:
    """The receipt of an interrupted run that had finished this very shard."""
    try:
        receipt = Receipt.from_json(json.loads((task.folder / f"{task.name}.json").read_bytes()))
    except (OSError, ValueError, KeyError, TypeError):
        return None
    tar, index = shard_files(task.folder, task.name)
    whole = receipt.shard and index.exists() and tar.exists() and tar.stat().st_size == receipt.shard.bytes
    return receipt if whole and receipt.key == task.key and not receipt.problems else None


def write_shard(task: ShardPlan) -> Receipt:
    saved, tally = task.folder / f"{task.name}.json", _Tally(ChannelMoments(len(task.encoding.layout.names)))
    saved.unlink(missing_ok=True)
    path, index = shard_files(task.folder, task.name)
    with writing_tar(path) as tar:
        rows = [_add_sample(tar, encoded, task.encoding) for encoded in _shuffled(task.samples, task.encoding, tally)]
    receipt = Receipt(task.key, tally.moments.result(), empty_tiles=tally.empty_tiles, problems=tally.problems)
    receipt.labelled = sorted(tally.labelled.items())
    if rows:
        _write_index(index, rows)
        receipt.shard = Shard(task.name, task.split, len(rows), tar.size, _digest(rows))
        receipt.heights, receipt.widths = (_span(row[side] for row in rows) for side in ("height", "width"))
    write_text(saved, json.dumps(asdict(receipt)))
    return receipt


def rehearse(sample: Sample, encoding: Encoding) -> tuple[int, dict[str, str]]:
    """The bytes that it would take, which are 0 for an empty tile, and its problems. Nothing is written."""
    tally = _Tally(ChannelMoments(len(encoding.layout.names)))
    tar = Tar(write=len)
    rows = [_add_sample(tar, encoded, encoding) for encoded in _encode_block([sample], encoding, tally)]
    return tar.size + sum(8 * len(row["digests"]) for row in rows), tally.problems


def _digest(rows: list[dict[str, Any]]) -> str:
    """Without the columns that the first release lacked, so that the same images keep their fingerprint."""
    later = {*IDENTITY_SCHEMA.names, *PLACEMENT_SCHEMA.names}
    unsaid = {"offsets", "sizes", *later}
    content = [[value for column, value in row.items() if column not in unsaid] for row in rows]
    return digest([column for column in rows[0] if column not in later], content)


def _span(values: Iterable[int]) -> list[int]:
    ordered = sorted(values)
    return [ordered[0], ordered[-1]]


def _shuffled(samples: Sequence[Sample], encoding: Encoding, tally: _Tally) -> Iterable[_Encoded]:
    blocks = [list(block) for _, block in itertools.groupby(samples, lambda sample: sample.reading)]
    encoded = (item for block in blocks for item in _encode_block(block, encoding, tally))
    if len(blocks) == len(samples):  # the plan shuffled them already, so none need be held
        return encoded
    held = list(encoded)
    return [held[index] for index in np.random.default_rng(encoding.options.seed).permutation(len(held))]


def _encode_block(block: Sequence[Sample], encoding: Encoding, tally: _Tally) -> Iterator[_Encoded]:
    """Read neighbouring samples at once, and note their statistics and any failure in `tally`."""
    first, blank = block[0], encoding.options.blank
    try:
        with open_images(first.entry.origins, encoding.options) as images:
            image = images[first.series]
            bounds = _bounds([sample.window for sample in block]).within(image.header.height, image.header.width)
            pixels, header = image.read(dict(first.plane), bounds), image.header
        if blank and first.entry.mask:
            ids = read_ids(first.entry.mask, bounds, encoding.options)
        if first.entry.raster:
            labels = read_labels(first.entry.raster, first.series, dict(first.plane), bounds, encoding.options)
        else:
            labels = np.broadcast_to(np.int32(UNLABELLED), pixels.shape[1:])
    except UserError as error:
        tally.problems |= {sample.id: str(error) for sample in block}
        return
    for sample in block:
        window = sample.window._replace(y=sample.window.y - bounds.y, x=sample.window.x - bounds.x)
        channels = slice(None) if sample.channels == tuple(range(len(pixels))) else list(sample.channels)  # no copy
        planes = np.ascontiguousarray(window.cut(pixels, header.nodata or 0)[channels], encoding.layout.dtype)
        if blank:
            planes = blanked(planes, window.cut(ids, 0), sample.entry, blank, header.nodata or 0)
        if encoding.options.tile and _is_empty(planes, header.nodata):
            tally.empty_tiles += 1
            continue
        tally.moments.add(planes, header.nodata)
        members = _members(planes, encoding)
        about: dict[str, Any] = {"nodata": header.nodata}
        if encoding.target_kind == "number":
            about["target"] = sample.entry.target
        elif encoding.target_kind == "raster":
            members["target.npy.zst"] = encode_array(own := window.cut(labels, UNLABELLED))
            tally.labelled.update(counts := pixels_by_value(own))
            about["labelled_pixels"] = sum(counts.values())
            about[PIXEL_CLASSES.name] = SEPARATOR.join(map(str, counts))
        about |= _placement_columns(header.placement.at(sample.window.y, sample.window.x))
        yield _Encoded(sample, members, [*map(plane_digest, planes)], about)


def _bounds(windows: Sequence[Window]) -> Window:
    y, x = min(window.y for window in windows), min(window.x for window in windows)
    return Window(y, x, max(w.y + w.height for w in windows) - y, max(w.x + w.width for w in windows) - x)


def _is_empty(planes: np.ndarray, nodata: float | None) -> bool:
    return all((valid == valid[:1]).all() for valid in (valid_values(plane, nodata) for plane in planes))


def _members(planes: np.ndarray, encoding: Encoding) -> dict[str, bytes]:
    if (together := encoding.planes_per_member) == 1:
        return {
            f"c{number:03d}.npy.zst": encode_array(plane, encoding.as_released) for number, plane in enumerate(planes)
        }
    stacks = ((first, planes[first : first + together]) for first in range(0, len(planes), together))
    return {f"c{first:03d}-{first + len(stack) - 1:03d}.npy.zst": encode_array(stack) for first, stack in stacks}


def _placement_columns(placement: Placement) -> dict[str, Any]:
    values = (*(placement.pixel_size or (None, None)), placement.unit, placement.crs, placement.transform)
    return {name: value for name, value in zip(PLACEMENT_SCHEMA.names, values, strict=True) if value is not None}


def _add_sample(tar: Tar, encoded: _Encoded, encoding: Encoding) -> dict[str, Any]:
    """Return its row of the index."""
    sample, members, digests, about = encoded
    entry, key = sample.entry, f"{sample.row:09d}"
    about = {"id": sample.id, "label": entry.label, "split": entry.split, "group": entry.group} | about
    offsets = [tar.add(f"{key}.{suffix}", member) for suffix, member in members.items()]
    names = (
        {"channels": encoding.layout.names} if encoding.planes_per_member == 1 else {}
    )  # they would outweigh small planes
    tar.add(f"{key}.json", json.dumps(about | names | {"meta": entry.columns}).encode())
    return (
        about
        | {"row": sample.row, "height": sample.window.height, "width": sample.window.width}
        | {"offsets": offsets, "sizes": [*map(len, members.values())], "checksums": [*map(checksum, members.values())]}
        | {"digests": digests, "files": sample.files}
        | {USER_COLUMN_PREFIX + name: text for name, text in entry.columns.items()}
    )


def _write_index(path: Path, rows: list[dict[str, Any]]) -> None:
    names = dict.fromkeys(itertools.chain.from_iterable(rows))
    optional = [
        column for column in (*TARGET_COLUMNS.values(), PIXEL_CLASSES, *PLACEMENT_SCHEMA) if column.name in names
    ]
    users = [pa.field(name, pa.string()) for name in names if name.startswith(USER_COLUMN_PREFIX)]
    table = pa.Table.from_pylist(rows, pa.schema([*INDEX_SCHEMA, *IDENTITY_SCHEMA, *optional, *users]))
    with atomic(path) as partial, partial.open("wb") as file:
        # zstd finds repeats as well, and a dictionary of digests would only add its indices to them.
        pq.write_table(table, file, compression="zstd", use_dictionary=False, write_page_checksum=True)
