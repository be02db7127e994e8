"""The features of whole splits. An encoder's are kept on disk, so that the next classifier needs no forward pass."""

import hashlib
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from icvit import distributed, tensorfile
from icvit.console import progress, say_once
from icvit.data.shards import Source
from icvit.errors import UserError
from icvit.files import cache_folder
from icvit.inference.config import EmbedConfig, FeatureConfig
from icvit.inference.encoders.base import Encoder
from icvit.inference.frozen_model import FrozenModel
from icvit.packing.cache import Lease, make_room

GRID_BLOCKS = 4  # DINOv2's probe reads the cls tokens of the last one or the last four blocks
LEVEL_SPREAD = 2.0  # a plane has few levels, and with many channels a probe would rather overfit their tokens
SPARE_BYTES = 2**30  # the cache never takes the last of a disk


class FeatureSource:
    """A row of features for each row of a source. A probe may choose among several sets of columns."""

    mixed_scales = False  # whether the columns must be standardised before distances mean anything

    def __init__(self, source: Source, config: EmbedConfig, device: torch.device) -> None:
        self.source, self.asked, self.device = source, config.features, device

    def joined(self, splits: Sequence[str], choice: FeatureConfig) -> Tensor:
        """(n, F), for the rows of the splits in order."""
        raise NotImplementedError

    def about(self) -> dict[str, Any]:
        """What a result says about where the features came from."""
        raise NotImplementedError

    def grid(self) -> list[FeatureConfig]:
        """The choices. The last holds all others, and the first wins a tie."""
        return [self.asked]

    def parts(self, choice: FeatureConfig) -> list[int]:
        """Those of the equally wide runs of columns that a choice has."""
        return [0]

    def columns(self, choice: FeatureConfig, whole: FeatureConfig, width: int) -> slice:
        """Where a choice of the grid lies among the `width` columns of the `whole`."""
        inner, outer = self.parts(choice), self.parts(whole)
        start, per_part = outer.index(inner[0]), width // len(outer)
        return slice(start * per_part, (start + len(inner)) * per_part)

    def spreads(self, choice: FeatureConfig, width: int) -> Tensor:
        """(width,): the standard deviation that a probe gives each column of a choice."""
        return torch.ones(width)

    def has_levels(self, choice: FeatureConfig) -> bool:
        return False


class EncoderFeatures(FeatureSource):
    """Every part that any classifier reads is computed in the one pass."""

    blocks = 1

    def __init__(self, encoder: Encoder, cached: bool) -> None:
        super().__init__(encoder.source, encoder.config, encoder.device)
        self.encoder, self.mixed_scales = encoder, encoder.mixed_scales
        self.cached, self.lease = cached and encoder.fingerprint is not None, Lease()
        self.rows, self.seconds = 0, 0.0  # of embedding, also where an earlier command did it

    def about(self) -> dict[str, Any]:
        encoder = self.encoder
        return {
            "weights_fingerprint": encoder.fingerprint,
            "channels": encoder.channels,
            "stats": encoder.scaling,
            "input_size": encoder.size or None,
            "rgb": encoder.sees_rgb,
            "images_per_s": self.rows / self.seconds if self.seconds else None,
        }

    def joined(self, splits: Sequence[str], choice: FeatureConfig) -> Tensor:
        """Part after part, each with its channels side by side or averaged."""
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
        if not self.cached:
            return self._compute(rows, every, advance)[0]
        path = cache_folder() / "features" / f"{self._key(rows, every)}.safetensors"
        self.lease.add(path)
        found = _load(path)
        # Processes compute together, so they must agree, and those on another machine may not see the file.
        if distributed.all_sum(torch.tensor(int(found is None), device=self.device)) or found is None:
            found = self._compute(rows, every, advance)
            if distributed.rank() == 0 and not _save(path, *found):
                remedy = "Raise ICVIT_CACHE_GB, or move ICVIT_CACHE."
                say_once(f"{path.parent} is full or read-only, so features are not kept. {remedy}")
        else:
            advance(len(rows))
            self.rows, self.seconds = self.rows + len(rows), self.seconds + found[1]
        return found[0]

    def _compute(self, rows: pa.Table, every: FeatureConfig, advance: Callable[[int], None]) -> tuple[Tensor, float]:
        """The features, and the seconds that they took."""
        started = time.perf_counter()
        features = self.encoder.run(rows, advance, lambda inputs: self.encoder(inputs, every))["features"]
        seconds = time.perf_counter() - started
        self.rows, self.seconds = self.rows + len(rows), self.seconds + seconds
        if not (finite := features.isfinite().flatten(1).all(dim=1)).all():
            first = rows["id"][int(finite.int().argmin())]
            raise UserError(f"{self.source.name}: the features of '{first}' are not finite. Try precision=fp32.")
        return features.unflatten(2, (-1, self.encoder.width)).transpose(1, 2).contiguous(), seconds

    def _key(self, rows: pa.Table, every: FeatureConfig) -> str:
        """Of everything that decides the numbers."""
        encoder = self.encoder
        own = (
            isinstance(encoder, FrozenModel)
            and encoder.classes
            and (encoder.trained_source, self.asked.levels is False)
        )
        model = encoder.fingerprint, encoder.sees_rgb, every, own
        data = encoder.source.fingerprint, rows["row"].to_pylist(), encoder.channels, encoder.preprocessing
        arithmetic = encoder.precision, encoder.device.type, torch.__version__, _code_digest()
        return hashlib.sha256(ascii((model, data, arithmetic)).encode()).hexdigest()[:32]


class TokenFeatures(EncoderFeatures):
    """A ViT's features come in parts: the cls tokens of the last blocks, the mean patch token, the levels."""

    def __init__(self, encoder: FrozenModel, cached: bool) -> None:
        super().__init__(encoder, cached)
        self.appends_levels = encoder.appends_levels
        self.grid_blocks = min(GRID_BLOCKS, encoder.description.backbone.depth)
        self.blocks = max(self.asked.blocks, self.grid_blocks)

    def grid(self) -> list[FeatureConfig]:
        """DINOv2's choices, and with levels. Those come first: a few validation rows are no reason to give them up."""
        depths, asked = sorted({1, self.grid_blocks}), self.asked
        tokens = [replace(asked, blocks=n, mean_patch=patch, levels=False) for n in depths for patch in (False, True)]
        if not self.has_levels(asked):
            return tokens
        *narrow, widest = (replace(asked, blocks=n, mean_patch=True, levels=True) for n in depths)
        return [*narrow, *([] if asked.levels else tokens), widest]

    def parts(self, choice: FeatureConfig) -> list[int]:
        tokens = range(self.blocks - choice.blocks, self.blocks + choice.mean_patch)
        return [*tokens, *([self.blocks + 1] if self.has_levels(choice) else [])]

    def spreads(self, choice: FeatureConfig, width: int) -> Tensor:
        parts = torch.tensor(self.parts(choice))
        return torch.where(parts > self.blocks, LEVEL_SPREAD, 1.0).repeat_interleave(width // len(parts))

    def has_levels(self, choice: FeatureConfig) -> bool:
        return self.appends_levels and choice.levels is not False


def features_of(encoder: Encoder, cached: bool) -> EncoderFeatures:
    if isinstance(encoder, FrozenModel) and not encoder.description.finetuned:
        return TokenFeatures(encoder, cached)
    return EncoderFeatures(encoder, cached)


@cache
def _code_digest() -> str:
    """Of the whole package, as the version number would miss an edited checkout."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).hexdigest()


def _load(path: Path) -> tuple[Tensor, float] | None:
    """None for a file that is missing or damaged."""
    try:
        seconds = tensorfile.read_header(path)["seconds"]
        return tensorfile.read_tensors(path)["features"], seconds
    except (OSError, UserError, KeyError, ValueError):
        return None


def _save(path: Path, features: Tensor, seconds: float) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if room := make_room(features.nbytes) and shutil.disk_usage(path.parent).free > features.nbytes + SPARE_BYTES:
            tensorfile.write(path, {"features": features}, {"seconds": seconds})
    except (OSError, UserError):
        return False
    return room
