"""A frozen model applied to the images of one source."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from icvit import distributed, hardware
from icvit.data.images import Images
from icvit.data.shards import Channel, Source
from icvit.errors import require
from icvit.evaluation.config import EmbedConfig, FeatureConfig
from icvit.models.channel_vit import ChannelViT
from icvit.models.config import ViTConfig
from icvit.models.vit import ViT
from icvit.weights.description import Description

# `features` (n, G, F), where G is 1 or the number of channels. From a finetuned model also `logits` (n, classes), and
# `channel_weights` (n, C) where its pooling has them.
Outputs = dict[str, Tensor]
Forward = Callable[[Tensor], Outputs]

CPU_BATCH_VALUES = 2**21  # of tokens times width; larger batches fall out of the cache and run slower


class Pace:
    """How `count` images of `planes` channels go through a frozen model: batch size, precision and compiler."""

    def __init__(
        self, config: EmbedConfig, backbone: ViTConfig, device: torch.device, count: int, planes: int, tokens: int
    ) -> None:
        self.device, self.precision = device, hardware.pick_precision(config.precision, device)
        self.compiled = hardware.should_compile(config.compile, device, count * planes * backbone.flop(tokens))
        self.batch_size = config.batch_size
        if device.type == "cpu":
            hardware.keep_freed_memory()
            self.batch_size = min(self.batch_size, max(1, CPU_BATCH_VALUES // (planes * tokens * backbone.width)))

    @contextmanager
    def computing(self) -> Iterator[None]:
        with torch.no_grad(), hardware.autocast(self.device, self.precision), hardware.compiling(self.compiled):
            yield


class Encoder:
    def __init__(
        self,
        model: ViT | ChannelViT,
        description: Description,
        source: Source,
        channels: Sequence[str],
        statistics: Sequence[Channel] | None,
        config: EmbedConfig,
        trained_source: int = 0,
    ) -> None:
        """For a finetuned model, `trained_source` says whose channel embeddings and classes apply."""
        self.trained_source = trained_source
        self.classes = description.sources[trained_source].classes if description.finetuned else []
        self.multi_label = bool(description.finetuned and description.finetuned.classifier.multi_label)
        self.model, self.description, self.source, self.config = model, description, source, config
        self.channels, self.statistics = list(channels), statistics
        self.device = next(model.parameters()).device
        self.precision = hardware.pick_precision(config.precision, self.device)
        backbone = description.backbone
        cap = None if description.finetuned else config.input.max_size
        self.size = config.input.size or min(backbone.image_size, cap or backbone.image_size)
        self.tokens = backbone.grid(self.size, "input.size") ** 2 + 1
        require(config.features.blocks <= backbone.depth, f"features.blocks can be at most {backbone.depth}.")
        if backbone.in_channels > 1:
            known = description.sources[0].channel_names
            unknown = [name for name in channels if name not in known]
            require(not unknown, f"This early-fusion model reads {', '.join(known)}, and not {', '.join(unknown)}.")
            self.slots = [known.index(name) for name in channels]

    def __call__(self, images: Tensor, features: FeatureConfig | None = None) -> Outputs:
        """Standardised (B, C, H, W) -> outputs, with other `features` than the config's if given."""
        if isinstance(self.model, ChannelViT):
            pooled, logits = self.model(
                images, self.model.ids_of(self.trained_source, self.channels), self.trained_source
            )
            weights = {} if pooled.channel_weights is None else {"channel_weights": pooled.channel_weights}
            return {"features": pooled.feature[:, None], "logits": logits, **weights}
        if (slots := self.description.backbone.in_channels) > 1:
            images = fill_absent_channels(images, self.slots, slots)
        features = features or self.config.features
        return {"features": self.model.features(images, features.blocks, features.mean_patch)}

    def run(
        self, rows: pa.Table, advance: Callable[[int], None] | None = None, forward: Forward | None = None
    ) -> Outputs:
        """The outputs for `rows` of the source's table, in their order, on the CPU of every process."""
        share = -(-len(rows) // distributed.world_size())
        mine = rows.slice(min(distributed.rank() * share, len(rows)), share)
        parts = []
        for outputs in self.batches(mine if len(mine) else rows.slice(0, 1), forward):  # if idle, for the shapes
            parts.append(outputs)
            if advance:
                advance(len(next(iter(outputs.values()))) * distributed.world_size())
        joined = {name: torch.cat([part[name] for part in parts])[: len(mine)] for name in parts[0]}
        return {name: distributed.concatenate(values).cpu() for name, values in joined.items()}

    def batches(self, rows: pa.Table, forward: Forward | None = None) -> Iterator[Outputs]:
        """The outputs for `rows`, batch by batch, on the device. `forward` takes the place of calling the encoder."""
        config, backbone, planes = self.config, self.description.backbone, len(self.channels)
        images = Images(
            self.source,
            np.column_stack([rows["shard"], rows["slot"]]),
            self.source.channel_indices(self.channels),
            self.statistics,
            self.size,
            config.input.fit,
            config.input.interpolation,
            self.description.normalize == "exposure",
        )
        pace = Pace(config, backbone, self.device, len(rows), planes, self.tokens)
        for batch in images.batches(pace.batch_size, hardware.pick_workers(config.workers, self.device), self.device):
            with pace.computing():
                outputs = (forward or self)(batch.to(hardware.weight_dtype(self.precision)))
            yield {name: values.float() for name, values in outputs.items()}

    def narrowed(self, places: Sequence[int]) -> "Encoder":
        """The same model on some of its channels."""
        channels, statistics = (
            [self.channels[n] for n in places],
            self.statistics and [self.statistics[n] for n in places],
        )
        return Encoder(
            self.model, self.description, self.source, channels, statistics, self.config, self.trained_source
        )

    def join_channels(self, features: Tensor) -> Tensor:
        """(n, G, F) -> (n, G * F), or (n, F) for their mean."""
        return features.mean(dim=1) if self.config.features.channels == "mean" else features.flatten(1)


def fill_absent_channels(images: Tensor, slots: Sequence[int], count: int) -> Tensor:
    """For early fusion: (B, k, H, W) -> (B, count, H, W). Absent channels are 0, and the others make up for them."""
    filled = images.new_zeros(len(images), count, *images.shape[2:])
    filled[:, slots] = images * (count / len(slots))
    return filled
