"""`method=coding-rate` and `method=lejepa`, which differ in their regulariser."""

from icvit.config import Settings
from icvit.console import say
from icvit.methods.adaptive import Values
from icvit.methods.multiview import losses
from icvit.methods.multiview.batches import MultiViewBatches
from icvit.methods.multiview.config import MultiViewConfig
from icvit.methods.multiview.objective import Loss, MultiViewObjective
from icvit.methods.pretraining import Pretraining
from icvit.training.request import RunRequest


class MultiView(Pretraining[MultiViewConfig]):
    schema, weights_prefix = MultiViewConfig, "backbone."
    title: str
    regularizer: float  # the default of that setting
    directions = 0  # random ones that its loss needs in each step

    @staticmethod
    def loss(weight: float) -> Loss:
        raise NotImplementedError

    @classmethod
    def resolve(cls, config: MultiViewConfig, settings: Settings, request: RunRequest[MultiViewConfig]) -> Values:
        config.regularizer = config.regularizer or cls.regularizer
        return super().resolve(config, settings, request)

    def build(self) -> None:
        config, views = self.config, self.config.views
        self.batches = MultiViewBatches(self.samples, self.layout, config, self.directions)
        self.objective = MultiViewObjective(config, self.backbone(), self.loss(config.regularizer or self.regularizer))
        self.description = self.describe({"objective": self.title})
        self.flop_per_image = 3 * views.count * config.model.flop(config.tokens(self.sources))
        say(f"Pretraining a ViT with {self.title}, on {views.count} views of {views.size} px.")
        self.note_unused_blur(config.augment)


class CodingRate(MultiView):
    name, title, regularizer = "coding-rate", "a coding rate", 1.0

    @staticmethod
    def loss(weight: float) -> Loss:
        return lambda embeddings, _: losses.coding_rate_loss(embeddings, weight)


class LeJepa(MultiView):
    name, title, regularizer, directions = "lejepa", "LeJEPA", 0.05, 128

    @staticmethod
    def loss(weight: float) -> Loss:
        return lambda embeddings, directions: losses.lejepa_loss(embeddings, directions, weight)
