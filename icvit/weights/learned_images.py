"""What a finetuned model remembers of the images whose labels it has learned: digests, under 8 bytes each."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icvit.data import groups
from icvit.data.digests import image_digests, varies
from icvit.data.shards import Source

MOST_PLANES = 2**16  # of a source that are remembered singly, which tells its images in a set with fewer channels
MOST_WHOLE_FILES = 2**16  # of a source's uncut images, which tells the tiles and crops that are cut from them later
MOST_READ_BYTES = 2**32  # of shards of the first release, which have no digests; larger sets go by their checksums
MOST_DIGESTS = 12_000_000  # safetensors allows a header of 100 MB


@dataclass(frozen=True, eq=False)
class LearnedImages:
    """Sorted digests of whole images, of some of their planes, and of their files.

    The key of a file that was not cut is inverted. It counts only against crops and tiles, as pixels tell the rest.
    """

    digests: np.ndarray

    @classmethod
    def of(cls, source: Source, rows: pa.Table) -> Self:
        identified = source.identified_table()
        identified, parts = identified.filter(pc.is_in(identified["row"], rows["row"])), []
        if sum(shard.bytes for shard in source.manifest.shards) > MOST_READ_BYTES:
            unknown = identified["pixels"].is_null()
            parts.append(source.checksum_digests(identified.filter(unknown)))
            rows = identified.filter(pc.invert(unknown))
        for _, planes in source.plane_digests(rows):
            share = MOST_PLANES / (len(rows) * planes.shape[1])
            parts += [image_digests(planes), planes[: int(np.ceil(share * len(planes)))].ravel()]
        owners, files = _files(identified)
        cut = _are_cut(identified)[owners]
        return cls(np.unique(np.concatenate([*parts, files[cut], ~files[~cut][:MOST_WHOLE_FILES]])))

    @classmethod
    def joined(cls, memories: Sequence[Self]) -> Self:
        return cls(np.unique(np.concatenate([memory.digests for memory in memories])))

    def knows(self, source: Source, rows: pa.Table, trained_channels: set[str]) -> np.ndarray:
        """(n,) for `rows` of the source's identified table. Flat images are equal by chance, and do not count."""
        known = self._has(source.checksum_digests(rows))
        shared = [name in trained_channels for name in source.channel_names]
        for places, planes in source.plane_digests(rows):
            known[places] &= varies(planes).any(axis=1)
            for some in (planes, planes[:, shared]):
                each = (self._has(some) | ~varies(some)).all(axis=1)
                known[places] |= (self._has(image_digests(some)) | each) & varies(some).any(axis=1)
        owners, files = _files(rows)
        known[owners[self._has(files) | (self._has(~files) & _are_cut(rows)[owners])]] = True
        return known

    def _has(self, digests: np.ndarray) -> np.ndarray:
        return self.digests[np.searchsorted(self.digests, digests) % len(self.digests)] == digests

    def to_text(self) -> str:
        """The gaps between neighbours, byte by byte, so that their leading zeros compress. Too many are thinned out."""
        kept = self.digests[:: -(-len(self.digests) // MOST_DIGESTS)]
        gaps = np.diff(kept, prepend=np.uint64(0)).astype("<u8")
        return base64.b64encode(imagecodecs.zstd_encode(gaps.view(np.uint8).reshape(-1, 8).T.tobytes())).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        planes = np.frombuffer(imagecodecs.zstd_decode(base64.b64decode(text)), np.uint8).reshape(8, -1)
        return cls(np.frombuffer(planes.T.tobytes(), "<u8").cumsum(dtype=np.uint64))


def _files(rows: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """The row that each key belongs to, and the keys of every row's files."""
    files = rows["files"].combine_chunks()
    return pc.list_parent_indices(files).to_numpy(), files.flatten().to_numpy()


def _are_cut(rows: pa.Table) -> np.ndarray:
    return pc.not_equal(rows["id"], groups.image_paths(rows)).to_numpy()
