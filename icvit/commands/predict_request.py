"""What `icvit predict` was asked for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from icvit.data import storage
from icvit.errors import require
from icvit.inference.config import PredictConfig
from icvit.inference.frozen_model import FrozenModel
from icvit.inference.opening import open_weights
from icvit.packing.entries import Entry
from icvit.packing.listings.dispatch import list_source
from icvit.packing.listings.target_column import why_not_classes
from icvit.packing.options import Options, parse_reduce
from icvit.packing.sources import open_cached, open_shards, open_sources
from icvit.weights.store import Weights


@dataclass(frozen=True)
class PredictRequest:
    weights: Weights
    data: str
    out: Path
    channels: list[str]
    config: PredictConfig
    device: torch.device
    overwrite: bool
    reading: dict[str, Any]  # those of the options for image files that were given

    @property
    def place(self) -> Path:
        return Path(self.data).expanduser()

    @property
    def is_packed(self) -> bool:
        return storage.is_remote(self.data) or bool(open_shards(self.place))

    def listing(self) -> tuple[list[Entry], Options]:
        """The image files, and how to read them."""
        reading = dict(self.reading)
        pattern, reduce = reading.pop("pattern", None), parse_reduce(reading.pop("reduce", None))
        axes, upsample = reading.pop("axes", "").upper() or None, reading.pop("upsample", pattern == "band")
        entries = list_source(self.place, pattern, planes=bool(reduce))
        return entries, Options(self.channels, axes, reduce, upsample=upsample, **reading)

    def model_on_shards(self) -> FrozenModel:
        """Images are first packed into the cache."""
        if self.is_packed:
            option = next(iter(self.reading), "").replace("_", "-")
            require(not option, f"--{option} is for image files, and {self.data} is packed already. Leave it out.")
            source, *others = open_sources(self.data)
            require(not others, f"{self.data} holds several sources, whose channels may differ. Give one at a time.")
        else:
            entries, options = self.listing()
            any_labels = bool(why_not_classes(entry.label for entry in entries))  # they are only copied to the table
            source = open_cached(self.place, entries, options, classes=any_labels)
        return open_weights(self.weights, source, self.channels, self.config, self.device, self_contained=False)
