"""Pretraining by distillation."""

from pathlib import Path

from icvit.config import Settings
from icvit.console import say
from icvit.methods.adaptive import Values, adapt
from icvit.methods.distill.config import DistillConfig
from icvit.methods.distill.objective import DistillBatches, DistillObjective
from icvit.methods.distill.teacher import load_teacher, open_teacher
from icvit.methods.planes import PlaneReader
from icvit.methods.pretraining import Pretraining
from icvit.training.request import RunRequest
from icvit.weights.first_release import learned_images_of
from icvit.weights.learned_images import LearnedImages


class Distill(Pretraining[DistillConfig]):
    name, schema, weights_prefix = "distill", DistillConfig, "backbone."

    @classmethod
    def resolve(cls, config: DistillConfig, settings: Settings, request: RunRequest[DistillConfig]) -> Values:
        adapted, weights = super().resolve(config, settings, request), load_teacher(config).weights
        if weights and weights.description.sources and not request.start:  # it knows planes only as it was shown them
            adapted |= adapt(config, settings, {"data.normalize": weights.description.normalize})
        return adapted

    def build(self) -> None:
        config, model, backbone = self.config, self.config.model, self.backbone()
        named = load_teacher(config)
        self.teachers_memory = learned_images_of(named.weights, self.sources)
        teacher = open_teacher(named, config, self.sources[0], self.device)
        self.batches = DistillBatches(PlaneReader(self.samples, config.channels, model.image_size), self.layout, config)
        self.objective = DistillObjective(config, backbone, teacher)
        name = Path(named.address).name
        self.description = self.describe({"objective": f"distillation from {name}"})
        self.flop_per_image = 3 * model.flop(1 + (model.image_size // model.patch_size) ** 2)
        say(f"Distilling {name} at {teacher.size} px into a ViT at {model.image_size} px.")

    def learned_images(self) -> LearnedImages | None:
        """A finetuned teacher passes on what it has learned of its labels."""
        memories = [memory for memory in (super().learned_images(), self.teachers_memory) if memory]
        return LearnedImages.joined(memories) if memories else None
