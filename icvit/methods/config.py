"""The settings that every method has."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from icvit.data.loader import DataConfig
from icvit.data.shards import Source
from icvit.models.config import ViTConfig
from icvit.ranges import BelowOne
from icvit.training.config import TrainingConfig
from icvit.training.footprint import Footprint


@dataclass
class MethodConfig(TrainingConfig):
    method: str = ""  # the way to train. pretraining.md lists them and explains auto; extending.md adds one
    model: ViTConfig = field(default_factory=ViTConfig)
    drop_path: BelowOne = 0.1  # the chance that an image skips a branch of a block
    data: DataConfig = field(default_factory=DataConfig)

    def footprint(self, sources: Sequence[Source]) -> Footprint:
        """What decides a step's memory. By default an image is one plane."""
        model = self.model
        return Footprint(model, model.weights(), [1 + (model.image_size // model.patch_size) ** 2], model.image_size**2)
