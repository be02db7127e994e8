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
from icvit.console import progress, say
from icvit.errors import UserError
from icvit.evaluation.config import FeatureConfig
from icvit.evaluation.encoder import Encoder
from icvit.files import cache_folder

GRID_BLOCKS = 4  # DINOv2's probe reads the cls tokens of the last one or the last four blocks
ROWS_PER_FILE = 4096
SPARE_BYTES = 2**30  # the cache never takes the last of a disk
DECIDING_CODE = (
    "models/*.py",
    "data/images.py",
    "data/scaling.py",
    "data/shards.py",
    "evaluation/encoder.py",
    "evaluation/features.py",
)


class Features:
    """An image's features come in parts: the cls tokens of the last blocks, then the mean patch token.

    Every part that any classifier reads is computed in the one pass. A finetuned model has a single part.
    """

    def __init__(self, encoder: Encoder, weights_fingerprint: str | None) -> None:
        """Without a fingerprint nothing is cached."""
        self.encoder, self.weights_fingerprint = encoder, weights_fingerprint
        backbone, asked = encoder.description.backbone, encoder.config.features
        self.width, self.asked = backbone.width, asked
        self.grid_blocks = min(GRID_BLOCKS, backbone.depth)
        self.blocks = max(asked.blocks, self.grid_blocks)

    def grid(self) -> list[FeatureConfig]:
        """DINOv2's choices, narrowest first."""
        if self.encoder.description.finetuned:
            return [self.asked]
        depths = sorted({1, self.grid_blocks})
        return [replace(self.asked, blocks=blocks, mean_patch=patch) for blocks in depths for patch in (False, True)]

    def parts(self, choice: FeatureConfig) -> slice:
        if self.encoder.description.finetuned:
            return slice(0, 1)
        return slice(self.blocks - choice.blocks, self.blocks + choice.mean_patch)

    def joined(self, splits: Sequence[str], choice: FeatureConfig) -> Tensor:
        """(n, F): part after part, each with its channels side by side or averaged."""
        parts, mean = self.parts(choice), choice.channels == "mean"
        return self.read(splits, lambda every: (every[:, parts].mean(dim=2) if mean else every[:, parts]).flatten(1))

    def read(self, splits: Sequence[str], reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """A row for each row of the splits, in order. `reduce` keeps what is wanted of (n, parts, channels, D)."""
        source = self.encoder.source
        total, done, kept = sum(map(source.count, splits)), 0, None
        with progress(f"Embedding {source.name}", total) as advance:
            for rows in map(source.table, splits):
                for start in range(0, len(rows), ROWS_PER_FILE):
                    some = reduce(self._cached(rows.slice(start, ROWS_PER_FILE), advance))
                    kept = some.new_empty(total, *some.shape[1:]) if kept is None else kept
                    kept[done : done + len(some)] = some
                    done += len(some)
        assert kept is not None and done == total
        return kept

    def _cached(self, rows: pa.Table, advance: Callable[[int], None]) -> Tensor:
        if self.weights_fingerprint is None:
            return self._compute(rows, advance)
        path = cache_folder() / "features" / f"{self._key(rows)}.safetensors"
        features = _load(path)
        # Processes compute together, so they must agree, and those on another machine may not see the file.
        if distributed.total(torch.tensor(int(features is None), device=self.encoder.device)) or features is None:
            features = self._compute(rows, advance)
            if distributed.rank() == 0 and not _save(path, features):
                _warn_once(path.parent)
        else:
            advance(len(rows))
        return features

    def _compute(self, rows: pa.Table, advance: Callable[[int], None]) -> Tensor:
        every = FeatureConfig(self.blocks, mean_patch=True)
        features = self.encoder.run(rows, advance, lambda images: self.encoder(images, every))["features"]
        if not (finite := features.isfinite().flatten(1).all(dim=1)).all():
            first = rows["id"][int(finite.int().argmin())]
            raise UserError(
                f"{self.encoder.source.name}: the features of '{first}' are not finite. Try precision=fp32."
            )
        return features.unflatten(2, (-1, self.width)).transpose(1, 2).contiguous()

    def _key(self, rows: pa.Table) -> str:
        """Of everything that decides the numbers."""
        encoder, shaping = self.encoder, self.encoder.config.input
        model = self.weights_fingerprint, encoder.trained_source, self.blocks
        data = encoder.source.fingerprint, rows["row"].to_pylist(), encoder.channels, encoder.statistics
        inputs = encoder.size, shaping.fit, shaping.interpolation
        arithmetic = encoder.precision, encoder.device.type, torch.__version__, _code_digest()
        return hashlib.sha256(ascii((model, data, inputs, arithmetic)).encode()).hexdigest()[:32]


@cache
def _code_digest() -> str:
    """The version number would miss an edited checkout."""
    package = Path(__file__).parent.parent
    files = sorted(path for pattern in DECIDING_CODE for path in package.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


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
        if room := shutil.disk_usage(path.parent).free > features.nbytes + SPARE_BYTES:
            tensorfile.write(path, {"features": features}, {})
    except (OSError, UserError):
        return False
    return room


@cache
def _warn_once(folder: Path) -> None:
    say(f"{folder} is full or read-only, so features are not kept. Set ICVIT_CACHE to another folder.")
