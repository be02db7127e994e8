"""The shard format, and random access to it. docs/formats.md describes the files."""

import copy
import hashlib
import io
import json
import math
import operator
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Self

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from icvit.data import staging, storage
from icvit.errors import UserError, require, suggest
from icvit.files import check_format

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SHARD_NAME = r"(train|val|test)-\d{6}"
KEPT_INDEXES = 512  # of shards, in memory; reading in the order of the user's listing jumps between all of them
CHECKS_AT_A_TIME = 16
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
        "offsets": pa.list_(pa.int64()),  # these three have one entry per channel
        "sizes": pa.list_(pa.int64()),
        "checksums": pa.list_(pa.uint32()),
    }
)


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
class Manifest:
    name: str
    dtype: str
    channels: list[Channel]
    shards: list[Shard]
    height: tuple[int, int]  # least and greatest
    width: tuple[int, int]
    format_version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        numbers = [value for channel in self.channels for value in astuple(channel)[1:]]
        named = all(re.fullmatch(SHARD_NAME, shard.name) and shard.name[:-7] == shard.split for shard in self.shards)
        counted = all(operator.index(shard.samples) > 0 < operator.index(shard.bytes) for shard in self.shards)
        if not (self.shards and named and counted and numbers and all(map(math.isfinite, numbers))):
            raise ValueError("its channels or shards are not valid")
        if np.dtype(self.dtype).kind not in "uif":
            raise ValueError(f"{self.dtype} is no type of pixel")

    @classmethod
    def load(cls, address: str) -> Self:
        try:
            fields = json.loads(storage.read_all(address))
            check_format(address, fields["format_version"], FORMAT_VERSION)
            fields["channels"] = [Channel(**channel) for channel in fields["channels"]]
            fields["shards"] = [Shard(**shard) for shard in fields["shards"]]
            fields["height"], fields["width"] = tuple(fields["height"]), tuple(fields["width"])
            return cls(**fields)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{address} is not a readable shard manifest ({error}). Pack the images again.") from error


def encode_plane(plane: np.ndarray) -> bytes:
    """(H, W) -> the bytes of an `.npy.zst` member."""
    stored = np.ascontiguousarray(plane, plane.dtype.newbyteorder("<"))
    return bytes(imagecodecs.zstd_encode(_npy_header(stored.shape, stored.dtype.str) + stored.data, level=1))


@lru_cache(maxsize=64)
def _npy_header(shape: tuple[int, ...], dtype: str) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()


def is_valid(pixels: np.ndarray, nodata: float | None) -> np.ndarray:
    return np.isfinite(pixels) if nodata is None else np.isfinite(pixels) & (pixels != pixels.dtype.type(nodata))


def checksum(member: bytes) -> int:
    return imagecodecs.deflate_crc32(member)


def _read_locations(index: str, shard: Shard) -> dict[str, np.ndarray]:
    """Where a shard's planes lie: (samples, C) offsets, sizes and checksums; (samples,) height, width and nodata."""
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

    @property
    def fingerprint(self) -> str:
        """Changes with any pixel, label, split or channel name, and not with where the folder lies."""
        content = [self.channel_names, [(shard.split, shard.digest) for shard in self.manifest.shards]]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]

    def count(self, split: str | None = None) -> int:
        return sum(shard.samples for shard in self.manifest.shards if split in (None, shard.split))

    def seems_labelled(self) -> bool:
        """Judged by one train shard, which spares reading the whole index."""
        shard = next((shard for shard in self.manifest.shards if shard.split == "train"), None)
        return (
            shard is not None and _read_index(self._index(shard), shard, ["label"])["label"].null_count < shard.samples
        )

    def keeping(self, shards: int) -> Self:
        """The same source, for a reader that needs the index of only so many shards at a time."""
        narrowed = copy.copy(self)
        narrowed._located, narrowed._kept = {}, shards
        return narrowed

    def check_files(self) -> None:
        """Find a missing or cut tar now, not hours into a run."""
        with ThreadPoolExecutor(CHECKS_AT_A_TIME) as threads:
            list(threads.map(self._check_file, self.manifest.shards))

    def _check_file(self, shard: Shard) -> None:
        tar = self._tar(shard)
        try:
            whole = storage.size(tar) == shard.bytes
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
        parts = [INDEX_SCHEMA.empty_table().append_column("shard", pa.array([], pa.int64()))]
        parts[0] = parts[0].append_column("slot", pa.array([], pa.int64()))
        for number, shard in enumerate(self.manifest.shards):
            if split in (None, shard.split):
                part = _read_index(self._index(shard), shard, None)
                part = part.append_column("shard", pa.array(np.full(shard.samples, number)))
                parts.append(part.append_column("slot", pa.array(np.arange(shard.samples))))
        whole = pa.concat_tables(parts, promote_options="default")
        return whole.drop_columns(["offsets", "sizes", "checksums"]).sort_by("row")

    def read(self, shard: int, slot: int, channels: Sequence[int]) -> np.ndarray:
        """(len(channels), H, W), as stored. No other channel is read."""
        at = self._locations(shard)
        planes = np.empty((len(channels), at["height"][slot], at["width"][slot]), self.manifest.dtype)
        for plane, channel in zip(planes, channels, strict=True):
            member = self._member(shard, slot, channel)
            # The index gives shape and dtype, which spares parsing the npy header: the pixels are the tail.
            npy = imagecodecs.zstd_decode(member)
            plane[:] = np.frombuffer(npy, plane.dtype, offset=len(npy) - plane.nbytes).reshape(plane.shape)
        return planes

    def read_valid(self, shard: int, slot: int, channels: Sequence[int]) -> np.ndarray:
        """As `read`, in float32, with NaN for nodata and infinities."""
        stored = self.read(shard, slot, channels)
        nodata = self._locations(shard)["nodata"][slot]
        if stored.dtype.kind == "f" or not np.isnan(nodata):
            stored = np.where(is_valid(stored, None if np.isnan(nodata) else nodata), stored, np.float32("nan"))
        return stored.astype(np.float32, copy=False)

    def signatures(self, shard: int) -> list[bytes]:
        """For each slot, bytes that are equal for samples with equal pixels, and for hardly any others."""
        at = self._locations(shard)
        return [row.tobytes() for row in np.hstack([at["checksums"], at["sizes"].astype(np.uint32)])]

    def _member(self, shard: int, slot: int, channel: int) -> bytes:
        entry, at = self.manifest.shards[shard], self._locations(shard)
        tar, place = self._tar(entry), (int(at["offsets"][slot, channel]), int(at["sizes"][slot, channel]))
        # The second try is at the origin: the fault may lie in the staged copy, or in one transfer.
        for address in (staging.nearest(tar, f"{entry.digest}-{entry.bytes}", entry.bytes), tar):
            member = storage.read_range(address, *place)
            if checksum(member) == at["checksums"][slot, channel]:
                return member
        sample = _read_index(self._index(entry), entry, ["id"])["id"][slot]
        raise DamagedSampleError(
            f"{tar}: channel '{self.channel_names[channel]}' of '{sample}' is damaged or cut short. "
            "Copy the shard or pack the images again.",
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
