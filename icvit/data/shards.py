"""The shard format, and random access to it. docs/formats.md describes the files."""

import copy
import hashlib
import json
import math
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, field
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from icvit.data import staging, storage
from icvit.data.digests import image_digests, plane_digest
from icvit.data.members import checksum, decode_array
from icvit.errors import UserError, require, suggest
from icvit.files import check_format

FORMAT_VERSION = 2  # the newest. A set that needs nothing of it is written as version 1
MANIFEST = "manifest.json"
SHARD_NAME = r"(train|val|test)-\d{6}"
KEPT_INDEXES = 512  # of shards, in memory; reading in the order of the user's listing jumps between all of them
REQUESTS_AT_A_TIME = 16
NARROW_TEXT_BYTES = 2**30  # Arrow's `string` holds 2 GiB in a column, and names that are made of it may be longer
USER_COLUMN_PREFIX = "meta."  # the user's own columns are text, under this prefix
INDEX_SCHEMA = pa.schema(
    {
        "row": pa.int64(),  # place in the user's listing; shards are shuffled
        "id": pa.string(),
        "label": pa.string(),
        "split": pa.string(),
        "group": pa.string(),
        "height": pa.int32(),
        "width": pa.int32(),
        "nodata": pa.float64(),
        "offsets": pa.list_(pa.int64()),  # these three have an entry for each member of planes, then for a label raster
        "sizes": pa.list_(pa.int64()),
        "checksums": pa.list_(pa.uint32()),
    }
)
# These identify a sample under any name. Shards of the first release lack these, and they are no part of a fingerprint.
IDENTITY_SCHEMA = pa.schema({"digests": pa.list_(pa.uint64()), "files": pa.list_(pa.uint64())})
# These are there where the files state them, and are no part of a fingerprint either.
PLACEMENT_SCHEMA = pa.schema(
    {
        "pixel_size_y": pa.float64(),
        "pixel_size_x": pa.float64(),
        "pixel_unit": pa.string(),
        "crs": pa.string(),
        "transform": pa.list_(pa.float64()),  # the sample's own
    }
)
TARGET_COLUMNS = {"number": pa.field("target", pa.float64()), "raster": pa.field("labelled_pixels", pa.int64())}
PIXEL_CLASSES = pa.field("pixel_classes", pa.string())  # the values in a label raster, joined as several labels are
TargetKind = Literal["number", "raster"]
UNLABELLED = -1  # in a label raster
SEPARATOR = ";"  # between the labels of one image


class DamagedSampleError(UserError):
    """A sample's bytes are not the ones that were packed."""

    def __init__(self, message: str, sample: str = "") -> None:
        super().__init__(message)
        self.sample = sample  # tells it from all others, wherever its shard lies


@dataclass(frozen=True)
class Channel:
    """A channel's name, and statistics of its valid training pixels in stored units."""

    name: str
    mean: float
    std: float
    min: float
    max: float


@dataclass(frozen=True)
class Shard:
    """`<name>.tar`, indexed by `index/<name>.parquet`. It holds one split, so its count is all a sampler needs."""

    name: str
    split: str
    samples: int
    bytes: int
    digest: str  # of its ids, labels, groups, user columns and checksums


@dataclass(frozen=True)
class TargetColumn:
    """What `icvit shards --target` packed with each image."""

    kind: TargetKind
    column: str
    values: list[int] = field(default_factory=list)  # of the rasters' labelled pixels, in order
    ignore: float | None = None
    pixels: list[int] = field(default_factory=list)  # how many of each value the train split has

    def __post_init__(self) -> None:
        if self.kind not in TARGET_COLUMNS or self.values != sorted(set(map(operator.index, self.values))):
            raise ValueError("its target is not valid")

    def __str__(self) -> str:
        if self.kind == "number":
            return f"the number `{self.column}`"
        shown = ", ".join([*map(str, self.values[:20]), *["..."] * (len(self.values) > 20)])
        return f"the raster `{self.column}`, with {len(self.values)} classes: {shown}"


@dataclass(frozen=True)
class Manifest:
    name: str
    dtype: str
    channels: list[Channel]
    shards: list[Shard]
    height: tuple[int, int]  # least and greatest
    width: tuple[int, int]
    by_wells: bool = True  # false where `--group` or a published split has taken the place of wells
    target: TargetColumn | None = None
    planes_per_member: int = 1  # small planes share one
    file_dtype: str | None = None  # where missing pixels or an offset made floats of it
    converted: str = ""  # what was applied to the numbers that the files store

    def __post_init__(self) -> None:
        numbers = [value for channel in self.channels for value in astuple(channel)[1:]]
        named = all(re.fullmatch(SHARD_NAME, shard.name) and shard.name[:-7] == shard.split for shard in self.shards)
        counted = all(operator.index(shard.samples) > 0 < operator.index(shard.bytes) for shard in self.shards)
        counted &= operator.index(self.planes_per_member) > 0
        if not (self.shards and named and counted and numbers and all(map(math.isfinite, numbers))):
            raise ValueError("its channels or shards are not valid")
        if np.dtype(self.dtype).kind not in "uif":
            raise ValueError(f"{self.dtype} is no type of pixel")

    @property
    def units(self) -> str:
        """The type whose scale the values are on."""
        return self.file_dtype or self.dtype

    @classmethod
    def load(cls, address: str) -> Self:
        try:
            fields = json.loads(storage.read_all(address))
            check_format(address, fields.pop("format_version"), FORMAT_VERSION)
            fields["channels"] = [Channel(**channel) for channel in fields["channels"]]
            fields["shards"] = [Shard(**shard) for shard in fields["shards"]]
            fields["height"], fields["width"] = tuple(fields["height"]), tuple(fields["width"])
            fields["target"] = TargetColumn(**fields["target"]) if "target" in fields else None
            return cls(**fields)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{address} is not a readable shard manifest ({error}). Pack the images again.") from error

    def to_json(self) -> str:
        """Without the keys that have their defaults, so that the first release reads what it can."""
        stated = {key: value for key, value in asdict(self).items() if value != getattr(Manifest, key, ...)}
        version = FORMAT_VERSION if self.target or self.planes_per_member > 1 else 1
        return json.dumps({"format_version": version} | stated, indent=1)


def is_valid(pixels: np.ndarray, nodata: float | None) -> np.ndarray:
    return np.isfinite(pixels) if nodata is None else np.isfinite(pixels) & (pixels != pixels.dtype.type(nodata))


def each_label(labels: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """The row that each label belongs to, and every label of every row."""
    lists = pc.split_pattern(labels if isinstance(labels, pa.Array) else labels.combine_chunks(), SEPARATOR)
    single = pc.utf8_trim_whitespace(lists.flatten())
    named = pc.not_equal(single, "")
    return lists.value_parent_indices().filter(named).to_numpy(), single.filter(named)


def concatenated(tables: Iterable[pa.Table]) -> pa.Table:
    """With nulls for the columns that some lack. Where a column has much text, all text becomes `large_string`."""
    whole = pa.concat_tables(tables, promote_options="permissive")
    texts = [column for column in whole.columns if column.type in (pa.string(), pa.large_string())]
    if all(column.type == pa.string() and column.nbytes <= NARROW_TEXT_BYTES for column in texts):
        return whole
    return whole.cast(pa.schema(f.with_type(pa.large_string()) if f.type == pa.string() else f for f in whole.schema))


def stored_digests(index: pa.Table) -> np.ndarray:
    """(samples, C), from a shard's index."""
    return index["digests"].combine_chunks().flatten().to_numpy().reshape(len(index), -1)


def _read_locations(index: str, shard: Shard) -> dict[str, np.ndarray]:
    """(samples, members) offsets, sizes and checksums; (samples,) height, width and nodata."""
    table = _read_index(index, shard, ["offsets", "sizes", "checksums", "height", "width", "nodata"])
    narrow = np.uint32 if shard.bytes < 2**32 else np.int64  # every worker holds hundreds of these
    return {
        name: np.array(column.combine_chunks().flatten()).astype(narrow).reshape(shard.samples, -1)
        if pa.types.is_list(column.type)
        else np.array(column)
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


def _read_index(index: str, shard: Shard, columns: list[str] | None) -> pa.Table:
    try:
        file = pq.ParquetFile(pa.BufferReader(storage.read_all(index)), page_checksum_verification=True)
        table = file.read(columns, use_threads=False)
        if not all(file.schema_arrow.field(field.name).type == field.type for field in INDEX_SCHEMA):
            raise ValueError("its columns have the wrong types")
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise UserError(f"{index} is not a readable shard index ({error}). Pack the images again.") from error
    require(
        len(table) == shard.samples,
        f"{index} lists {len(table)} samples where the manifest has {shard.samples}. Pack the images again.",
    )
    return table


class Source:
    """One shard folder: images that share their channels. A sample is addressed by (shard, slot)."""

    def __init__(self, address: str) -> None:
        self.address = address.rstrip("/")
        self.manifest = Manifest.load(f"{self.address}/{MANIFEST}")
        self.name = self.manifest.name
        self.channel_names = [channel.name for channel in self.manifest.channels]
        self._located: dict[int, dict[str, np.ndarray]] = {}
        self._kept = KEPT_INDEXES
        self.lease: object = None  # keeps the folder in the cache, if it lies there

    @property
    def fingerprint(self) -> str:
        """Changes with any pixel, label, target, split or channel name, and not with where the folder lies."""
        content = [self.channel_names, [(shard.split, shard.digest) for shard in self.manifest.shards]]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]

    @property
    def has_label_rasters(self) -> bool:
        return self.manifest.target is not None and self.manifest.target.kind == "raster"

    def count(self, split: str | None = None) -> int:
        return sum(shard.samples for shard in self.manifest.shards if split in (None, shard.split))

    def seems_labelled(self) -> bool:
        """Judged by one train shard, which spares reading the whole index."""
        shard = next((shard for shard in self.manifest.shards if shard.split == "train"), None)
        return (
            shard is not None and _read_index(self._index(shard), shard, ["label"])["label"].null_count < shard.samples
        )

    def nodata(self) -> float | None:
        """The value that marks missing pixels, judged by one shard. None if it has several, or one that is a valid
        value in some of its images."""
        marks = self._locations(0)["nodata"]
        values = np.unique(marks[np.isfinite(marks)])
        if len(values) != 1:
            return None
        never_valid = not any(channel.min <= values[0] <= channel.max for channel in self.manifest.channels)
        return float(values[0]) if never_valid or (marks == values[0]).all() else None

    def keeping(self, shards: int) -> Self:
        """The same source, for a reader that needs the index of only so many shards at a time."""
        narrowed = copy.copy(self)
        narrowed._located, narrowed._kept = {}, shards
        return narrowed

    def check_files(self) -> None:
        """Find a missing or cut tar now, not hours into a run."""
        with ThreadPoolExecutor(REQUESTS_AT_A_TIME) as threads:
            list(threads.map(self._check_file, self.manifest.shards))

    def _check_file(self, shard: Shard) -> None:
        tar = self._tar(shard)
        try:
            whole = storage.has_size(tar, shard.bytes)
        except FileNotFoundError:
            raise UserError(f"{tar} is missing. Copy the shard or pack the images again.") from None
        require(whole, f"{tar} does not have its {shard.bytes:,} bytes. Copy the shard or pack the images again.")

    def channel_indices(self, names: Sequence[str] | None) -> list[int]:
        """Where the named channels lie. None means all."""
        for name in names or ():
            if name not in self.channel_names:
                raise UserError(f"{self.name} has no channel '{name}'. {suggest(name, self.channel_names)}")
        require(len(set(names or ())) == len(names or ()), f"A channel is named twice in {list(names or ())}.")
        return [self.channel_names.index(name) for name in names or self.channel_names]

    def table(self, split: str | None = None) -> pa.Table:
        """The index in the order of the user's listing, with each sample's `shard` and `slot`."""
        return self._table(split, identified=False)

    def identified_table(self, thorough: bool = False) -> pa.Table:
        """All rows, with a digest of their `pixels` and the keys of their `files`.

        Shards of the first release have no digests, so their pixels are read: all of them if `thorough`, which lets
        them be compared with other sets, and else only those that have another row's checksums.
        """
        rows = self._table(None, identified=True)
        if not rows["pixels"].null_count:
            return rows
        digests, missing = rows["pixels"].fill_null(0).to_numpy().copy(), rows["pixels"].is_null().to_numpy()
        _, kinds, repeats = np.unique(self.checksum_digests(rows), return_inverse=True, return_counts=True)
        wanted = missing & (thorough | (repeats[kinds] > 1))
        for places, planes in self.plane_digests(rows.filter(wanted)):
            digests[np.flatnonzero(wanted)[places]] = image_digests(planes)
        known = pa.array(digests, mask=missing & ~wanted)
        return rows.set_column(rows.column_names.index("pixels"), "pixels", known)

    def plane_digests(self, rows: pa.Table) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Shard by shard: places in `rows`, and their digests (n, C). A sample that is damaged has zeros."""
        shards, slots = rows["shard"].to_numpy(), rows["slot"].to_numpy()
        order = np.lexsort((slots, shards))
        for places in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1) if len(order) else ():
            number = int(shards[places[0]])
            shard = self.manifest.shards[number]
            index = _read_index(self._index(shard), shard, ["row", "digests"])
            if "digests" in index.column_names:
                yield places, stored_digests(index)[slots[places]]
                continue
            digests = np.zeros((len(places), len(self.channel_names)), np.uint64)
            for row, slot in zip(digests, slots[places], strict=True):
                with suppress(DamagedSampleError):  # whoever needs its pixels will name it
                    row[:] = [plane_digest(plane) for plane in self.read(number, slot, range(len(row)))]
            yield places, digests

    def checksum_digests(self, rows: pa.Table) -> np.ndarray:
        """(n,), of the compressed bytes. Any index gives them, but they change with zstd's version."""
        counts, digests = [shard.samples for shard in self.manifest.shards], []
        for at in map(self._locations, range(len(counts))):
            members = at["sizes"].astype(np.uint64) << np.uint64(32) | at["checksums"].astype(np.uint64)
            digests.append(image_digests(members[:, :-1] if self.has_label_rasters else members))
        return np.concatenate(digests)[np.cumsum([0, *counts])[rows["shard"].to_numpy()] + rows["slot"].to_numpy()]

    def _table(self, split: str | None, identified: bool) -> pa.Table:
        fields = [*INDEX_SCHEMA, pa.field("shard", pa.int64()), pa.field("slot", pa.int64())]
        fields += [IDENTITY_SCHEMA.field("files"), pa.field("pixels", pa.uint64())] if identified else []
        fields += [TARGET_COLUMNS[self.manifest.target.kind]] if self.manifest.target else []
        unwanted = ["offsets", "sizes", "checksums", "digests", *([] if identified else ["files"])]
        parts = [pa.schema([field for field in fields if field.name not in unwanted]).empty_table()]

        def read(number: int) -> pa.Table:
            shard = self.manifest.shards[number]
            part = _read_index(self._index(shard), shard, None)
            if identified and "digests" in part.column_names:
                part = part.append_column("pixels", pa.array(image_digests(stored_digests(part))))
            part = part.drop_columns([name for name in unwanted if name in part.column_names])
            part = part.append_column("shard", pa.array(np.full(shard.samples, number)))
            return part.append_column("slot", pa.array(np.arange(shard.samples)))

        numbers = [number for number, shard in enumerate(self.manifest.shards) if split in (None, shard.split)]
        with ThreadPoolExecutor(REQUESTS_AT_A_TIME) as threads:
            parts += threads.map(read, numbers) if storage.is_remote(self.address) else map(read, numbers)
        return concatenated(parts).sort_by("row")

    def read(self, shard: int, slot: int, channels: Sequence[int]) -> np.ndarray:
        """(len(channels), H, W), as stored. Only the members that hold these channels are read."""
        shape, together = self.shape(shard, slot), self.manifest.planes_per_member
        planes = np.empty((len(channels), *shape), self.manifest.dtype)
        stacks: dict[int, np.ndarray] = {}
        for index, channel in enumerate(channels):
            number, place = divmod(channel, together)
            if number not in stacks:
                stacks = stacks if together > 1 else {}  # a large plane is not held twice
                member = self._member(shard, slot, number, f"channel '{self.channel_names[channel]}'")
                count = min(together, len(self.channel_names) - number * together)
                stacks[number] = decode_array(member, planes.dtype, (count, *shape))
            planes[index] = stacks[number][place]
        return planes

    def read_target(self, shard: int, slot: int) -> np.ndarray:
        """(H, W) int64: each pixel's place in the target's `values`, or -1 where it is unlabelled."""
        target = self.manifest.target
        if target is None or not self.has_label_rasters:
            raise UserError(f"{self.name} has no label rasters. Name their column with `icvit shards --target`.")
        labels = decode_array(
            self._member(shard, slot, -1, "the label raster"), np.dtype("<i4"), self.shape(shard, slot)
        )
        return np.searchsorted([UNLABELLED, *target.values], labels).astype(np.int64, copy=False) - 1

    def shape(self, shard: int, slot: int) -> tuple[int, int]:
        at = self._locations(shard)
        return int(at["height"][slot]), int(at["width"][slot])

    def read_valid(self, shard: int, slot: int, channels: Sequence[int]) -> np.ndarray:
        """As `read`, in float32, with NaN for nodata and infinities."""
        stored = self.read(shard, slot, channels)
        nodata = self._locations(shard)["nodata"][slot]
        if stored.dtype.kind == "f" or not np.isnan(nodata):
            stored = np.where(is_valid(stored, None if np.isnan(nodata) else nodata), stored, np.float32("nan"))
        return stored.astype(np.float32, copy=False)

    def _member(self, shard: int, slot: int, number: int, what: str) -> bytes:
        entry, at = self.manifest.shards[shard], self._locations(shard)
        tar, place = self._tar(entry), (int(at["offsets"][slot, number]), int(at["sizes"][slot, number]))
        # The second try is at the origin: the fault may lie in the staged copy, or in one transfer.
        for address in (staging.nearest(tar, f"{entry.digest}-{entry.bytes}", entry.bytes), tar):
            member = storage.read_range(address, *place)
            if checksum(member) == at["checksums"][slot, number]:
                return member
        sample = _read_index(self._index(entry), entry, ["id"])["id"][slot]
        raise DamagedSampleError(
            f"{tar}: {what} of '{sample}' is damaged or cut short. Copy the shard or pack the images again.",
            f"{entry.digest}/{slot}",
        )

    def _locations(self, shard: int) -> dict[str, np.ndarray]:
        if shard not in self._located:
            if len(self._located) >= self._kept:
                del self._located[next(iter(self._located))]  # the one read longest ago
            entry = self.manifest.shards[shard]
            self._located[shard] = _read_locations(self._index(entry), entry)
        return self._located[shard]

    def _tar(self, shard: Shard) -> str:
        return f"{self.address}/{shard.name}.tar"

    def _index(self, shard: Shard) -> str:
        return f"{self.address}/index/{shard.name}.parquet"
