"""What the methods of `icvit pretrain` share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeVar

from icvit.config import Settings
from icvit.console import say
from icvit.data.augment.views import AugmentConfig
from icvit.data.shards import Source
from icvit.errors import require
from icvit.methods.adaptive import Values, adapt, rates, shape_model
from icvit.methods.base import Method
from icvit.methods.config import MethodConfig
from icvit.methods.layer_decay import backbone_rule
from icvit.methods.monitor import KnnMonitor, monitor
from icvit.methods.planes import ChannelConfig
from icvit.methods.rank import WatchedObjective
from icvit.models.vit import ViT
from icvit.training.objective import ParameterRule
from icvit.training.request import RunRequest


def gentle_augment() -> AugmentConfig:
    """Half of DINO's change in shape, contrast and level."""
    return AugmentConfig((0.87, 1.15), contrast=0.2, shift=0.2)


@dataclass
class PretrainingConfig(MethodConfig):
    section = "pretrain"

    channels: ChannelConfig = field(default_factory=ChannelConfig)

    def sequences(self, sources: Sequence[Source]) -> int:
        """The most grids of patches that a view has."""
        return self.channels.most(sources) // self.model.in_channels

    def require_pairs(self) -> None:
        """For a loss that compares the images of a sub-batch."""
        require(
            (self.group_size or 0) >= 2,
            "A plane needs others to differ from. Both group_size and batch_size / accumulate must be 2 or more.",
        )


class BackboneAndHead(WatchedObjective):
    """An objective that trains one ViT, which sees no masks. Its other parameters are the head."""

    def __init__(self, config: PretrainingConfig, backbone: ViT) -> None:
        super().__init__()
        self.config, self.backbone = config, backbone
        backbone.mask_token.requires_grad_(False)

    def rule(self, parameter_name: str) -> ParameterRule:
        part, _, name = parameter_name.partition(".")
        if part != "backbone":
            return ParameterRule("head")
        return backbone_rule(self.backbone, name, self.config.optimizer)


Config = TypeVar("Config", bound=PretrainingConfig)


class Pretraining(Method[Config]):
    @classmethod
    def resolve(cls, config: Config, settings: Settings, request: RunRequest[Config]) -> Values:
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
        rows = sum(source.count("train") for source in sources)
        config.count_steps(rows)
        adapted |= adapt(config, settings, cls.adaptive_defaults(config, request))
        config.resolve(rows)
        return adapted

    @classmethod
    def adaptive_defaults(cls, config: Config, request: RunRequest[Config]) -> Values:
        """For a config whose steps and model are known."""
        return rates(config, continued=request.start is not None)

    def note_unused_blur(self, augment: AugmentConfig) -> None:
        """For a method that never blurs."""
        if tuple(augment.blur_sigma) != AugmentConfig.blur_sigma:
            say(f"Warning: augment.blur_sigma has no effect, as method={self.name} does not blur.")

    def validator(self, sources: Sequence[Source], first_scores: dict[str, float]) -> KnnMonitor:
        return monitor(self, attrgetter(self.weights_prefix.rstrip("."))(self.objective), sources, first_scores)
