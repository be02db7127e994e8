"""The settings of `method=coding-rate` and `method=lejepa`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from icvit.data.augment.views import AugmentConfig
from icvit.data.shards import Source
from icvit.methods.pretraining import PretrainingConfig, gentle_augment
from icvit.ranges import Areas, BelowOne, Positive, Several
from icvit.training.footprint import Footprint

LEAST_GROUP_SIZE = 8


@dataclass
class ViewConfig:
    count: Several = 4  # views of each plane
    size: int | None = None  # their side; null is half of model.image_size, in whole patches
    area: Areas = (0.2, 0.3)  # their share of the image. Near (size / image_size)², objects keep their size


@dataclass
class ProjectorConfig:
    hidden: Several = 256  # width of its hidden layer
    width: Several = 128  # of the embeddings that the loss compares


@dataclass
class MultiViewConfig(PretrainingConfig):
    drop_path: BelowOne = 0.0  # the chance that a view skips a branch of a block
    views: ViewConfig = field(default_factory=ViewConfig)
    augment: AugmentConfig = field(default_factory=gentle_augment)
    projector: ProjectorConfig = field(default_factory=ProjectorConfig)
    regularizer: Positive | None = None  # its weight against the views' agreement; null is the method's own

    def usual_group_size(self) -> int:
        """A batch such as 34 gets larger sub-batches, not pairs: the regulariser sees no further than one."""
        usual, images = super().usual_group_size(), self.batch_size // self.accumulate
        least = max(usual, min(LEAST_GROUP_SIZE, images // 2))
        return next((size for size in range(least, images + 1) if images % size == 0), usual)

    def resolve(self, train_rows: int) -> None:
        super().resolve(train_rows)
        side = self.model.grid(self.model.image_size, "model.image_size")
        self.views.size = self.views.size or -(-side // 2) * self.model.patch_size
        self.model.grid(self.views.size, "views.size")
        self.require_pairs()

    def tokens(self, sources: Sequence[Source]) -> int:
        """Of a view."""
        return 1 + self.sequences(sources) * ((self.views.size or 0) // self.model.patch_size) ** 2

    def footprint(self, sources: Sequence[Source]) -> Footprint:
        count, model = self.views.count, self.model
        pixels = self.channels.most(sources) * count * (self.views.size or 0) ** 2
        return Footprint(model, model.weights(), [self.tokens(sources)] * count, pixels)
