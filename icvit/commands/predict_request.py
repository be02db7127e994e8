"""What `icvit predict` was asked for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from icvit.errors import require
from icvit.inference.config import PredictConfig
from icvit.inference.frozen_model import FrozenModel
from icvit.inference.opening import open_weights
from icvit.packing.sources import open_sources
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

    def model_on_shards(self) -> FrozenModel:
        """Images are first packed into the cache."""
        require(
            not self.reading,
            f"--{next(iter(self.reading), '')} is only for maps straight from files. Give it to `icvit shards`.",
        )
        source, *others = open_sources(self.data)
        require(not others, f"{self.data} holds several sources, whose channels may differ. Give them one at a time.")
        return open_weights(self.weights, source, self.channels, self.config, self.device, self_contained=False)
