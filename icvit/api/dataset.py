"""A shard folder as a torch dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.utils.data import Dataset

from icvit.data import storage
from icvit.data.shards import Source
from icvit.errors import require


class Item(TypedDict):
    image: Tensor  # (C, H, W) float32 in stored units, with NaN for missing pixels
    label: int  # the place in the dataset's `classes`, or -1
    id: str


class ShardDataset(Dataset[Item]):
    """The samples of one shard folder, in the order of its listing. `rows` is their index, with the user's columns."""

    def __init__(
        self,
        shards: str | Path | Source,
        split: str | None = None,
        channels: Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        """`classes` number the samples' labels as another dataset or a model does."""
        if not isinstance(shards, Source) and not storage.is_remote(str(shards)):
            shards = Path(shards).expanduser().absolute()
        self.source = shards if isinstance(shards, Source) else Source(str(shards))
        self._indices = self.source.channel_indices(channels)
        self.channels = [self.source.channel_names[index] for index in self._indices]
        everything = self.source.table()
        self.rows = (everything.filter(pc.equal(everything["split"], split)) if split else everything).combine_chunks()
        require(len(self.rows), f"{self.source.name} has no rows in the split '{split}'.")
        # Of all splits, so that a class has the same number in each.
        self.classes = list(classes or sorted(everything["label"].drop_null().unique().to_pylist()))
        # By name, because a number would mean another class in a set that lacks one.
        self.labels = np.array(self.rows["label"].fill_null("").to_pylist(), str)
        unknown = sorted(set(self.labels.tolist()) - {*self.classes, ""})
        require(not unknown, f"{self.source.name} has the classes {', '.join(unknown)} too. Add them to classes=.")
        self._numbers = pc.index_in(self.rows["label"], pa.array(self.classes, pa.string())).fill_null(-1).to_numpy()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Item:
        shard, slot, name = (self.rows[column][int(index)].as_py() for column in ("shard", "slot", "id"))
        image = torch.from_numpy(self.source.read_valid(shard, slot, self._indices))
        return {"image": image, "label": int(self._numbers[index]), "id": name}
