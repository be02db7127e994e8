"""One shard: its samples read, encoded and written, with its index and a receipt."""

import io
import itertools
import json
import os
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from icvit.data.digests import plane_digest
from icvit.data.moments import Moments, valid_values
from icvit.data.shards import (
    IDENTITY_SCHEMA,
    INDEX_SCHEMA,
    TARGET_COLUMNS,
    UNLABELLED,
    USER_COLUMN_PREFIX,
    Shard,
    TargetKind,
    checksum,
    encode_plane,
)
from icvit.errors import UserError
from icvit.files import atomic, write_text
from icvit.packing.entries import digest
from icvit.packing.label_rasters import pixels_by_value, read_labels
from icvit.packing.options import Options
from icvit.packing.plan import Sample
from icvit.packing.reader import Window, open_images
from icvit.packing.survey import Layout


@dataclass(frozen=True)
class ShardPlan:
    folder: Path
    name: str
    split: str
    samples: list[Sample]
    layout: Layout
    options: Options
    target_kind: TargetKind | None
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


class _Encoded(NamedTuple):
    sample: Sample
    nodata: float | None
    members: dict[str, bytes]  # by suffix
    digests: list[int]
    target: dict[str, float | None]  # its column of the index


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
    receipt, saved = Receipt(task.key, [Moments() for _ in task.layout.names]), task.folder / f"{task.name}.json"
    saved.unlink(missing_ok=True)
    tar, index = shard_files(task.folder, task.name)
    labelled: Counter[int] = Counter()
    with atomic(tar) as partial, partial.open("wb", buffering=2**16) as file:
        rows = _write_tar(file, _shuffled(task, receipt, labelled), task.layout.names)
    receipt.labelled = sorted(labelled.items())
    _drop_from_page_cache(tar)
    if rows:
        _write_index(index, rows)
        unsaid = ("offsets", "sizes", *IDENTITY_SCHEMA.names)
        content = [[value for column, value in row.items() if column not in unsaid] for row in rows]
        columns = [column for column in rows[0] if column not in IDENTITY_SCHEMA.names]
        receipt.shard = Shard(task.name, task.split, len(rows), tar.stat().st_size, digest(columns, content))
        receipt.heights, receipt.widths = (_span(row[side] for row in rows) for side in ("height", "width"))
    write_text(saved, json.dumps(asdict(receipt)))
    return receipt


def _drop_from_page_cache(path: Path) -> None:
    """The next shard then reuses these pages, which costs the kernel far less than finding fresh ones."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _span(values: Iterable[int]) -> list[int]:
    ordered = sorted(values)
    return [ordered[0], ordered[-1]]


def _shuffled(task: ShardPlan, receipt: Receipt, labelled: Counter[int]) -> Iterable[_Encoded]:
    blocks = [list(block) for _, block in itertools.groupby(task.samples, lambda sample: sample.reading)]
    encoded = (item for block in blocks for item in _encode_block(block, task, receipt, labelled))
    if len(blocks) == len(task.samples):  # the plan shuffled them already, so none need be held
        return encoded
    held = list(encoded)
    return [held[index] for index in np.random.default_rng(task.options.seed).permutation(len(held))]


def _encode_block(
    block: Sequence[Sample], task: ShardPlan, receipt: Receipt, labelled: Counter[int]
) -> Iterator[_Encoded]:
    """Read neighbouring samples at once, and note their statistics and any failure in `receipt`."""
    first, bounds = block[0], _bounds([sample.window for sample in block])
    try:
        with open_images(first.entry.origins, task.options) as images:
            image = images[first.series]
            pixels, nodata = image.read(dict(first.plane), bounds), image.header.nodata
        if first.entry.raster:
            labels = read_labels(first.entry.raster, first.series, dict(first.plane), bounds, task.options)
        else:
            labels = np.broadcast_to(np.int32(UNLABELLED), pixels.shape[1:])
    except UserError as error:
        receipt.problems |= {sample.id: str(error) for sample in block}
        return
    for sample in block:
        window = sample.window._replace(y=sample.window.y - bounds.y, x=sample.window.x - bounds.x)
        planes = [
            np.ascontiguousarray(pixels[channel, *window.slices], task.layout.dtype) for channel in sample.channels
        ]
        values = [valid_values(plane, nodata) for plane in planes]
        if task.options.tile and all((valid == valid[:1]).all() for valid in values):
            receipt.empty_tiles += 1
            continue
        for moments, valid in zip(receipt.moments, values, strict=True):
            moments.add(valid)
        members = {f"c{number:03d}.npy.zst": encode_plane(plane) for number, plane in enumerate(planes)}
        target: dict[str, Any] = {"target": sample.entry.target} if task.target_kind == "number" else {}
        if task.target_kind == "raster":
            members["target.npy.zst"], counts = (
                encode_plane(labels[window.slices]),
                pixels_by_value(labels[window.slices]),
            )
            target["labelled_pixels"] = sum(counts.values())
            labelled.update(counts)
        yield _Encoded(sample, nodata, members, [*map(plane_digest, planes)], target)


def _bounds(windows: Sequence[Window]) -> Window:
    y, x = min(window.y for window in windows), min(window.x for window in windows)
    return Window(y, x, max(w.y + w.height for w in windows) - y, max(w.x + w.width for w in windows) - x)


def _write_tar(file: BinaryIO, encoded: Iterable[_Encoded], channels: list[str]) -> list[dict[str, Any]]:
    """Return the rows of the index."""
    rows = []
    with tarfile.TarFile(fileobj=file, mode="w", copybufsize=2**24) as tar:
        for sample, nodata, members, digests, target in encoded:
            entry, sizes = sample.entry, [len(member) for member in members.values()]
            about = {
                "id": sample.id,
                "label": entry.label,
                "split": entry.split,
                "group": entry.group,
                "nodata": nodata,
                **target,
            }
            # Each member is a header block, then its bytes padded to whole blocks.
            spans = (tarfile.BLOCKSIZE + size + -size % tarfile.BLOCKSIZE for size in sizes[:-1])
            offsets = list(itertools.accumulate(spans, initial=file.tell() + tarfile.BLOCKSIZE))
            text = json.dumps(about | {"channels": channels, "meta": entry.columns})
            _add_sample(tar, f"{sample.row:09d}", members | {"json": text.encode()})
            rows.append(
                about
                | {"row": sample.row, "height": sample.window.height, "width": sample.window.width}
                | {"offsets": offsets, "sizes": sizes, "checksums": [*map(checksum, members.values())]}
                | {"digests": digests, "files": sample.files}
                | {USER_COLUMN_PREFIX + name: text for name, text in entry.columns.items()}
            )
    return rows


def _write_index(path: Path, rows: list[dict[str, Any]]) -> None:
    user_columns = dict.fromkeys(name for row in rows for name in row if name.startswith(USER_COLUMN_PREFIX))
    own = [*INDEX_SCHEMA, *IDENTITY_SCHEMA, *(column for column in TARGET_COLUMNS.values() if column.name in rows[0])]
    schema = pa.schema([*own, *(pa.field(name, pa.string()) for name in user_columns)])
    with atomic(path) as partial, partial.open("wb") as file:
        pq.write_table(pa.Table.from_pylist(rows, schema), file, compression="zstd", write_page_checksum=True)


def _add_sample(tar: tarfile.TarFile, key: str, members: dict[str, bytes]) -> None:
    """As webdataset's writer does. Importing that would load torch, for a second and 0.5 GB in each worker."""
    for suffix, content in members.items():
        header = tarfile.TarInfo(f"{key}.{suffix}")
        header.size, header.mode, header.uname, header.gname = len(content), 0o444, "bigdata", "bigdata"
        tar.addfile(header, io.BytesIO(content))
