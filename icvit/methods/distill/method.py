"""Pretraining by distillation."""

from pathlib import Path

from icvit.config import Settings
from icvit.console import say
from icvit.inference.frozen_model import FrozenModel
from icvit.methods.adaptive import Values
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
        if weights and weights.description.sources and not (request.start or "data.normalize" in settings):
            # It knows planes only as it was shown them. As with --weights, that holds with adapt=false too.
            config.data.normalize = adapted["data.normalize"] = weights.description.normalize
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
        self.note_unused_blur(config.augment)
        if isinstance(teacher, FrozenModel):  # another library's model does not tell its cost
            self.flop_per_image += teacher.description.backbone.flop(1 + teacher.grid**2)
            if teacher.description.sources and teacher.normalize != config.data.normalize:
                say(
                    f"Warning: {name} was trained with data.normalize={teacher.normalize}, and will be shown planes "
                    f"scaled by {config.data.normalize}, as the student is."
                )

    def learned_images(self) -> LearnedImages | None:
        """A finetuned teacher passes on what it has learned of its labels."""
        memories = [memory for memory in (super().learned_images(), self.teachers_memory) if memory]
        return LearnedImages.joined(memories) if memories else None
