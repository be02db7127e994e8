"""The interface of a way to train, with the wiring that all share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import pyarrow as pa
import torch

from icvit import config as configs
from icvit import distributed
from icvit.console import say
from icvit.data.loader import TrainingSamples
from icvit.data.order import source_shares
from icvit.data.scaling import statistics_for
from icvit.data.shards import Source
from icvit.inference.config import EmbedConfig, FeatureConfig
from icvit.inference.frozen_model import FrozenModel
from icvit.methods.adaptive import Values, shape_model
from icvit.methods.config import MethodConfig
from icvit.models.channel_vit import ChannelViT, ChannelViTConfig
from icvit.models.vit import ViT
from icvit.training.objective import Objective
from icvit.training.request import RunRequest
from icvit.weights.description import Description, TrainedSource
from icvit.weights.first_release import learned_images_of
from icvit.weights.learned_images import LearnedImages
from icvit.weights.store import Weights
from icvit.weights.strict import load_strictly

Config = TypeVar("Config", bound=MethodConfig)
Validate = Callable[[int], dict[str, float]]  # the scores after so many steps


class Method(Generic[Config]):
    """A subclass's `build` sets the attributes below the schema."""

    name: str
    schema: type[Config]  # its `section` is the command
    objective: Objective
    batches: Callable[[int], Sequence[Any]]  # a step's micro-batches on this process; it is sent to loader workers
    description: Description
    weights_prefix: str  # of the objective's tensors that are the trained model
    flop_per_image = 0.0  # decides whether compiling repays

    def __init__(
        self,
        config: Config,
        sources: Sequence[Source],
        start: Weights | None,
        device: torch.device,
        first_release: bool = False,
    ) -> None:
        self.config, self.sources, self.start, self.first_release = config, sources, start, first_release
        self.device, self.rows = device, self.train_rows()
        self.sizes = [len(rows) for rows in self.rows] if self.rows else [source.count("train") for source in sources]
        self.shares, size = source_shares(sources, config.data.weights, self.sizes), config.group_size or 1
        self.samples = TrainingSamples(sources, self.shares, config.data.normalize, config.seed, size, self.rows)
        self.layout = distributed.BatchLayout(
            config.batch_size, size, config.accumulate, distributed.world_size(), distributed.rank()
        )
        torch.manual_seed(config.seed)
        self.build()
        self.objective.to(device)
        self.announce()

    @classmethod
    def resolve(cls, config: Config, settings: configs.Settings, request: RunRequest[Config]) -> Values:
        """Fill in what follows from the data and the weights. Returns the values that were adapted."""
        adapted = shape_model(config, settings, request)
        config.resolve(sum(source.count("train") for source in request.sources))
        return adapted

    def train_rows(self) -> Sequence[pa.Table] | None:
        """Of each source, if not its whole train split."""
        return None

    def build(self) -> None:
        raise NotImplementedError

    def validator(self, sources: Sequence[Source], first_scores: dict[str, float]) -> Validate:
        """`first_scores` are those of step 0, in a resumed run."""
        return lambda step: {}

    def learned_images(self) -> LearnedImages | None:
        """The images whose labels the weights will have learned."""
        return learned_images_of(self.start, self.sources)

    def backbone(self) -> ViT:
        """With the starting weights, if there are any."""
        backbone = ViT(self.config.model)
        if self.start:
            resized = self.start.backbone().resized(self.config.model.image_size, "model.image_size")
            load_strictly(backbone, resized.tensors, self.start.address)
        return backbone

    def describe(
        self, recipe: dict[str, Any], finetuned: ChannelViTConfig | None = None, classes: Sequence[list[str]] = ()
    ) -> Description:
        config, start = self.config, Path(self.start.address).name if self.start else "scratch"
        budget = {"steps": config.steps, "batch_size": config.batch_size}
        recipe = {"job": config.section, **recipe, "start": start, **budget}
        trained = [TrainedSource.of(source, classes[n] if classes else None) for n, source in enumerate(self.sources)]
        return Description(config.model, config.data.normalize, trained, recipe, finetuned, config.data.fit)

    def encoder(
        self, model: ViT | ChannelViT, source: Source, number: int = 0, levels: bool | None = None
    ) -> FrozenModel:
        """For validation: the model as it is now, on the source with this `number`."""
        config, features = self.config, FeatureConfig(levels=levels)
        settings = EmbedConfig(features=features, workers=config.workers, precision=config.precision, compile="false")
        statistics = statistics_for(config.data.normalize, source.manifest.channels)
        return FrozenModel(model, self.description, source.channel_names, statistics, settings, number).on(source)

    def announce(self) -> None:
        """What will happen, before the first step."""
        config = self.config
        steps, optimizer = config.steps or 0, config.optimizer
        say(
            f"{steps:,} steps at a global batch of {config.batch_size}. The learning rate rises to {optimizer.lr:.3g} "
            f"over {round(optimizer.warmup * steps):,} steps."
        )
        for source, share, rows in zip(self.sources, self.shares, self.sizes, strict=True):
            channels, dtype = source.manifest.channels, source.manifest.dtype
            say(
                f"  {source.name}: {share:.1%} of samples; {rows:,} train images, each seen "
                f"{share * steps * config.batch_size / rows:,.1f} times; {len(channels)} {dtype} channels "
                f"from {min(channel.min for channel in channels):g} to {max(channel.max for channel in channels):g}"
            )
