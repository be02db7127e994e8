"""Pretraining by self-distillation on single channels."""

from icvit.config import Settings
from icvit.console import say
from icvit.data.augment.drop_path import drop_rates
from icvit.methods.adaptive import Values
from icvit.methods.dino.batches import MultiCropBatches
from icvit.methods.dino.config import PretrainConfig, adaptive_defaults
from icvit.methods.dino.objective import DinoObjective
from icvit.methods.pretraining import Pretraining
from icvit.models.vit import ViT
from icvit.training.objective import Objective
from icvit.training.request import RunRequest

HEAD_WARMUP = 0.1


class Dino(Pretraining[PretrainConfig]):
    name, weights_prefix = "dino", "teacher.backbone."
    schema: type[PretrainConfig] = PretrainConfig

    @classmethod
    def resolve(cls, config: PretrainConfig, settings: Settings, request: RunRequest[PretrainConfig]) -> Values:
        if config.head_warmup is None:  # the gradients of random heads would ruin a trained backbone
            config.head_warmup = HEAD_WARMUP if request.start else 0
        return super().resolve(config, settings, request)

    @classmethod
    def adaptive_defaults(cls, config: PretrainConfig, request: RunRequest[PretrainConfig]) -> Values:
        planes = sum(source.count("train") * len(source.channel_names) for source in request.sources)
        return adaptive_defaults(config, planes // config.model.in_channels, continued=request.start is not None)

    def build(self) -> None:
        config, model, backbone = self.config, self.config.model, self.backbone()
        self.batches = MultiCropBatches(
            self.samples, self.layout, config, drop_rates(config.drop_path, model.depth, config.drop_path_uniform)
        )
        kind, self.objective = self.named_objective(backbone)
        self.description = self.describe({"objective": kind})
        self.flop_per_image = config.flop_per_image(config.sequences(self.sources))
        say(
            f"Pretraining a ViT of {sum(p.numel() for p in backbone.parameters()) / 1e6:.1f}M parameters with {kind}, "
            f"on 2 crops of {model.image_size} px and {config.crops.local_count} of {config.crops.local_size} px."
        )

    def named_objective(self, backbone: ViT) -> tuple[str, Objective]:
        loss = self.config.loss
        return "DINO" if not loss.patch else "DINOv2" if loss.koleo else "iBOT", DinoObjective(self.config, backbone)
