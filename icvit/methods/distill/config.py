"""The settings of `method=distill`."""

from dataclasses import dataclass, field

from icvit.data.augment.views import AugmentConfig
from icvit.errors import require
from icvit.methods.planes import ChannelConfig
from icvit.methods.pretraining import PretrainingConfig, gentle_augment
from icvit.ranges import Areas, BelowOne


@dataclass
class DistillConfig(PretrainingConfig):
    teacher: str = ""  # whatever `icvit embed --weights` takes. Its size may follow, as in `W,input.size=112`
    area: Areas = (0.8, 1.0)  # of the view that both see, as a share of the image's largest square
    drop_path: BelowOne = 0.0  # the chance that a view skips a branch of a student's block
    augment: AugmentConfig = field(default_factory=gentle_augment)

    def resolve(self, train_rows: int) -> None:
        super().resolve(train_rows)
        self.model.grid(self.model.image_size, "model.image_size")
        require(self.channels == ChannelConfig(), "method=distill trains on single channels. Leave out channels.*.")
