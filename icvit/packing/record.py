"""What a shard folder was packed from, kept so that it can be checked against its source and added to."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from icvit.data.moments import Moments
from icvit.data.shards import MANIFEST, Channel, Manifest, Shard, TargetColumn, TargetKind
from icvit.errors import UserError
from icvit.files import check_format, write_text
from icvit.packing.entries import digest
from icvit.packing.options import Options
from icvit.packing.plan import Sample, planes_per_member
from icvit.packing.survey import Layout
from icvit.packing.writer import Encoding, Receipt

FORMAT_VERSION = 1


@dataclass
class Record:
    options: Options
    layout: Layout | None = None
    stamps: dict[str, str] = field(default_factory=dict)  # of every entry that was listed, by id
    skipped: dict[str, str] = field(default_factory=dict)  # reasons, by id
    receipts: list[Receipt] = field(default_factory=list)
    rows: int = 0
    format_version: int = FORMAT_VERSION
    by_wells: bool = True
    target_kind: TargetKind | None = None
    planes_per_member: int = 0  # 0 until the first samples are planned

    @property
    def shards(self) -> list[Shard]:
        return [receipt.shard for receipt in self.receipts if receipt.shard]

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = record_path(folder, Manifest.load(str(folder / MANIFEST)).shards)
        try:
            fields = json.loads(path.read_bytes())
            check_format(path, fields["format_version"], FORMAT_VERSION)
            fields["receipts"] = [Receipt.from_json(receipt) for receipt in fields["receipts"]]
            fields.setdefault("planes_per_member", 1)
            return cls(**fields | {"options": Options(**fields["options"]), "layout": Layout(**fields["layout"])})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{path} is not a readable packing record ({error}). Pack again with --overwrite."
            ) from error

    def save(self, folder: Path) -> None:
        write_text(record_path(folder, self.shards), json.dumps(vars(self), default=asdict))

    def encoding(self, samples: Sequence[Sample], as_released: bool = False) -> Encoding:
        """A set's first `samples` settle how many planes share a member."""
        assert self.layout
        if not self.planes_per_member:
            self.planes_per_member = 1 if as_released else planes_per_member(samples, self.layout)
        return Encoding(self.layout, self.options, self.target_kind, self.planes_per_member, as_released)

    def target(self) -> TargetColumn | None:
        if self.target_kind is None or self.options.target is None:
            return None
        pixels: Counter[int] = Counter()
        for receipt in self.receipts:
            in_train = bool(receipt.shard and receipt.shard.split == "train")
            pixels.update({value: count * in_train for value, count in receipt.labelled})
        values = sorted(pixels)
        counts = [pixels[value] for value in values]
        return TargetColumn(self.target_kind, self.options.target, values, self.options.ignore, counts)

    def manifest(self, name: str) -> Manifest:
        assert self.layout
        training = [receipt for receipt in self.receipts if receipt.shard and receipt.shard.split == "train"]
        channels = []
        for number, channel in enumerate(self.layout.names):
            moments = Moments()
            for receipt in training or self.receipts:
                moments.merge(receipt.moments[number])
            channels.append(Channel(channel, *moments.summary()))
        heights = [height for receipt in self.receipts for height in receipt.heights]
        widths = [width for receipt in self.receipts for width in receipt.widths]
        height, width = (min(heights), max(heights)), (min(widths), max(widths))
        widened = self.layout.dtype != self.layout.file_dtype and "mean" not in self.options.reduce.values()
        read_as = self.layout.file_dtype if widened else None, " and ".join(self.layout.conversions)
        later = self.by_wells, self.target(), self.planes_per_member, *read_as
        return Manifest(name, self.layout.dtype, channels, self.shards, height, width, *later)


def record_path(folder: Path, shards: list[Shard]) -> Path:
    """Named after the shards it describes, so that replacing the manifest switches to the new record in one step."""
    return folder / "index" / f"_record-{digest([shard.digest for shard in shards])}.json"
