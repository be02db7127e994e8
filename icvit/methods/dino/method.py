"""Pretraining by self-distillation on single channels."""

from collections.abc import Sequence

from icvit.config import Settings
from icvit.console import say
from icvit.data.augment.drop_path import drop_rates
from icvit.data.shards import Source
from icvit.errors import require
from icvit.methods.adaptive import Values, adapt, shape_model
from icvit.methods.base import Method
from icvit.methods.dino.batches import MultiCropBatches
from icvit.methods.dino.config import PretrainConfig, adaptive_defaults
from icvit.methods.dino.objective import Distillation
from icvit.methods.monitor import KnnMonitor, monitor
from icvit.training.request import RunRequest

HEAD_WARMUP = 0.1


class Dino(Method[PretrainConfig]):
    name, schema, weights_prefix = "dino", PretrainConfig, "teacher.backbone."
    objective: Distillation

    @classmethod
    def resolve(cls, config: PretrainConfig, settings: Settings, request: RunRequest[PretrainConfig]) -> Values:
        sources, start = request.sources, request.start
        fused = config.channels.most(sources) if config.channels.mode == "fused" else 1
        adapted = shape_model(config, settings, request)
        if start:
            require(config.model.in_channels == fused, f"{start.address} and channels.mode disagree on early fusion.")
            if fused > 1 and start.description.sources:
                known = start.description.sources[0].channel_names
                require(
                    known == sources[0].channel_names,
                    f"{start.address} fuses the channels {', '.join(known)}, in that order. Pack the data so.",
                )
        config.model.in_channels = fused
        if config.head_warmup is None:  # the gradients of random heads would ruin a trained backbone
            config.head_warmup = HEAD_WARMUP if start else 0
        rows = sum(source.count("train") for source in sources)
        planes = sum(source.count("train") * len(source.channel_names) for source in sources) // fused
        config.count_steps(rows)
        adapted |= adapt(config, settings, adaptive_defaults(config, planes, continued=start is not None))
        config.resolve(rows)
        return adapted

    def build(self) -> None:
        config, model, backbone = self.config, self.config.model, self.backbone()
        self.batches = MultiCropBatches(
            self.samples, self.layout, config, drop_rates(config.drop_path, model.depth, config.drop_path_uniform)
        )
        self.objective = Distillation(config, backbone)
        kind = "DINO" if not config.loss.patch else "DINOv2" if config.loss.koleo else "iBOT"
        self.description = self.describe({"objective": kind})
        self.flop_per_image = config.flop_per_image(config.channels.most(self.sources) // model.in_channels)
        say(
            f"Pretraining a ViT of {sum(p.numel() for p in backbone.parameters()) / 1e6:.1f}M parameters with {kind}, "
            f"on 2 crops of {model.image_size} px and {config.crops.local_count} of {config.crops.local_size} px."
        )

    def validator(self, sources: Sequence[Source], first_scores: dict[str, float]) -> KnnMonitor:
        return monitor(self, self.objective.teacher.backbone, sources, first_scores)
