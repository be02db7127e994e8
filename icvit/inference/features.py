"""The features of whole splits, kept on disk so that the next classifier needs no forward pass."""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import pyarrow as pa
import torch
from torch import Tensor

from icvit import distributed, tensorfile
from icvit.console import progress, say_once
from icvit.errors import UserError
from icvit.files import cache_folder
from icvit.inference.config import FeatureConfig
from icvit.inference.encoder import Encoder
from icvit.packing.cache import Lease, make_room

GRID_BLOCKS = 4  # DINOv2's probe reads the cls tokens of the last one or the last four blocks
LEVEL_SPREAD = 2.0  # a plane has few levels, and with many channels a probe would rather overfit their tokens
SPARE_BYTES = 2**30  # the cache never takes the last of a disk


class Features:
    """An image's features come in parts: the cls tokens of the last blocks, the mean patch token, the levels.

    Every part that any classifier reads is computed in the one pass. A finetuned model has a single part.
    """

    def __init__(self, encoder: Encoder, weights_fingerprint: str | None) -> None:
        """Without a fingerprint nothing is cached."""
        self.encoder, self.weights_fingerprint = encoder, weights_fingerprint
        self.lease = Lease()
        backbone, asked = encoder.description.backbone, encoder.config.features
        self.width, self.asked = backbone.width, asked
        self.grid_blocks = min(GRID_BLOCKS, backbone.depth)
        self.blocks = max(asked.blocks, self.grid_blocks)

    def grid(self) -> list[FeatureConfig]:
        """DINOv2's choices, and with levels. The last holds all others. The first wins a tie: a few validation rows
        are no reason to give up the levels."""
        if self.encoder.description.finetuned:
            return [self.asked]
        depths, asked = sorted({1, self.grid_blocks}), self.asked
        tokens = [replace(asked, blocks=n, mean_patch=patch, levels=False) for n in depths for patch in (False, True)]
        if not self.has_levels(asked):
            return tokens
        *narrow, widest = (replace(asked, blocks=n, mean_patch=True, levels=True) for n in depths)
        return [*narrow, *([] if asked.levels else tokens), widest]

    def parts(self, choice: FeatureConfig) -> list[int]:
        if self.encoder.description.finetuned:
            return [0]
        tokens = range(self.blocks - choice.blocks, self.blocks + choice.mean_patch)
        return [*tokens, *([self.blocks + 1] if self.has_levels(choice) else [])]

    def columns(self, choice: FeatureConfig, whole: FeatureConfig, width: int) -> slice:
        """Where a choice of the grid lies among the `width` columns of the `whole`."""
        inner, outer = self.parts(choice), self.parts(whole)
        start, per_part = outer.index(inner[0]), width // len(outer)
        return slice(start * per_part, (start + len(inner)) * per_part)

    def spreads(self, choice: FeatureConfig, width: int) -> Tensor:
        """(width,): the standard deviation that a probe gives each column of a choice."""
        parts = torch.tensor(self.parts(choice))
        return torch.where(parts > self.blocks, LEVEL_SPREAD, 1.0).repeat_interleave(width // len(parts))

    def has_levels(self, choice: FeatureConfig) -> bool:
        return self.encoder.appends_levels and choice.levels is not False

    def joined(self, splits: Sequence[str], choice: FeatureConfig) -> Tensor:
        """(n, F): part after part, each with its channels side by side or averaged."""
        parts = self.parts(choice)
        return self.read(splits, lambda every: every[:, parts].flatten(1), apart=choice.channels == "concat")

    def read(self, splits: Sequence[str], reduce: Callable[[Tensor], Tensor], apart: bool = True) -> Tensor:
        """A row for each row of the splits, in order. `reduce` keeps what is wanted of (n, parts, channels, D).

        Unless the channels are kept `apart`, it is given their mean as the only one.
        """
        source, count = self.encoder.source, self.encoder.rows_at_a_time(self.blocks, apart=True)
        every = FeatureConfig(self.blocks)
        if not apart and source.count() > count:  # a small set's channels are cached apart, to serve both ways
            every, count = replace(every, channels="mean"), self.encoder.rows_at_a_time(self.blocks, apart=False)
        total, done, kept = sum(map(source.count, splits)), 0, None
        with progress(f"Embedding {source.name}", total) as advance:
            for rows in map(source.table, splits):
                for start in range(0, len(rows), count):
                    some = self._cached(rows.slice(start, count), every, advance)
                    some = reduce(some if apart else some.mean(dim=2, keepdim=True))
                    kept = some.new_empty(total, *some.shape[1:]) if kept is None else kept
                    kept[done : done + len(some)] = some
                    done += len(some)
        assert kept is not None and done == total
        return kept

    def _cached(self, rows: pa.Table, every: FeatureConfig, advance: Callable[[int], None]) -> Tensor:
        if self.weights_fingerprint is None:
            return self._compute(rows, every, advance)
        path = cache_folder() / "features" / f"{self._key(rows, every)}.safetensors"
        self.lease.add(path)
        features = _load(path)
        # Processes compute together, so they must agree, and those on another machine may not see the file.
        if distributed.all_sum(torch.tensor(int(features is None), device=self.encoder.device)) or features is None:
            features = self._compute(rows, every, advance)
            if distributed.rank() == 0 and not _save(path, features):
                remedy = "Raise ICVIT_CACHE_GB, or move ICVIT_CACHE."
                say_once(f"{path.parent} is full or read-only, so features are not kept. {remedy}")
        else:
            advance(len(rows))
        return features

    def _compute(self, rows: pa.Table, every: FeatureConfig, advance: Callable[[int], None]) -> Tensor:
        features = self.encoder.run(rows, advance, lambda inputs: self.encoder(inputs, every))["features"]
        if not (finite := features.isfinite().flatten(1).all(dim=1)).all():
            first = rows["id"][int(finite.int().argmin())]
            raise UserError(
                f"{self.encoder.source.name}: the features of '{first}' are not finite. Try precision=fp32."
            )
        return features.unflatten(2, (-1, self.width)).transpose(1, 2).contiguous()

    def _key(self, rows: pa.Table, every: FeatureConfig) -> str:
        """Of everything that decides the numbers."""
        encoder = self.encoder
        hides_levels = encoder.description.finetuned and self.asked.levels is False
        model = self.weights_fingerprint, encoder.trained_source, every, hides_levels
        data = encoder.source.fingerprint, rows["row"].to_pylist(), encoder.channels, encoder.preprocessing
        arithmetic = encoder.precision, encoder.device.type, torch.__version__, _code_digest()
        return hashlib.sha256(ascii((model, data, arithmetic)).encode()).hexdigest()[:32]


@cache
def _code_digest() -> str:
    """Of the whole package, as the version number would miss an edited checkout."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).hexdigest()


def _load(path: Path) -> Tensor | None:
    """None for a file that is missing or damaged."""
    try:
        tensorfile.read_header(path)  # refuses another format version
        return tensorfile.read_tensors(path)["features"]
    except (OSError, UserError, KeyError, ValueError):
        return None


def _save(path: Path, features: Tensor) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if room := make_room(features.nbytes) and shutil.disk_usage(path.parent).free > features.nbytes + SPARE_BYTES:
            tensorfile.write(path, {"features": features}, {})
    except (OSError, UserError):
        return False
    return room
