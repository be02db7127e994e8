"""The interface of an encoder, with the batching that all share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from icvit import distributed, hardware
from icvit.data.images import Inputs, Preprocessing, batch_slices
from icvit.data.loader import stream
from icvit.data.scaling import Normalization
from icvit.data.shards import Channel, Source
from icvit.data.sizes import has_one_size
from icvit.errors import UserError
from icvit.inference.config import FeatureConfig
from icvit.inference.request import EncoderRequest
from icvit.weights.matching import Scaling

# `features` (n, G, F), where G is 1 or the number of channels. From a finetuned model also `logits` (n, classes), and
# `channel_weights` (n, C) where its pooling has them.
Outputs = dict[str, Tensor]
Forward = Callable[[Inputs], Outputs]

MAX_ROWS, MAX_VALUES = 4096, 2**25  # of the features that are held at a time, and lost to an interruption


class Encoder:
    """`--weights NAME` or `NAME:argument` chooses a subclass. It sets `width`, and has `encode`.

    It is given each plane's own z-scores at the stored size, unless it sets a `size` or calls `scale_by`.
    """

    name: str
    size = 0  # of its square input; 0 leaves images as they are
    span: int | None = None  # the stored pixels that `size` covers, if all images must keep one scale
    normalize: Normalization = "dataset"
    width: int  # of one channel's features
    fingerprint: str | None = None  # of its weights; without one, features are neither cached nor resumed
    feature_names: Sequence[str] = ()  # of one channel's columns, where numbers would say too little
    joins_channels = False  # whether an image gives one vector, and not one a channel
    mixed_scales = False  # whether its features must be standardised before distances mean anything

    def __init__(self, request: EncoderRequest) -> None:
        self.source, self.channels, self.config = request.source, request.channels, request.config
        self._device, self.fit = request.device, request.config.input.fit or "pad"
        self.scale_by(Scaling(None, "per-image"))

    def scale_by(self, scaling: Scaling) -> None:
        self.statistics: Sequence[Channel] | None = scaling.statistics
        self.scaling, self.nodata = scaling.origin, scaling.nodata

    def encode(self, inputs: Inputs) -> Tensor:
        """(B, C, F), or (B, 1, F) if it joins channels."""
        raise NotImplementedError

    def in_windows(self) -> "Encoder":
        """The encoder that has `grid_features` for windows of its `size`, which are cut from images as they are."""
        return self

    def grid_features(self, inputs: Inputs) -> Tensor:
        """(B, rows, columns, F): the features at each place of a square grid."""
        raise UserError("This encoder gives one vector an image, and label rasters need one for each place in it.")

    def pixel_logits(self, inputs: Inputs) -> Tensor:
        """(B, classes, size, size), of a model that was finetuned on label rasters."""
        raise NotImplementedError

    def __call__(self, inputs: Inputs, features: FeatureConfig | None = None) -> Outputs:
        """With other `features` than the config's, if given."""
        return {"features": join_channels(self.encode(inputs), features or self.config.features)}

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def precision(self) -> hardware.Precision:
        return hardware.pick_precision(self.config.precision, self.device)

    @property
    def preprocessing(self) -> Preprocessing:
        interpolation = self.config.input.interpolation
        return Preprocessing(
            self.normalize, self.statistics, self.size, self.fit, interpolation, self.nodata, self.span
        )

    def settings(self) -> dict[str, dict[str, Any]]:
        """`input` and `features` as they apply, for the record of an output."""
        used = {"size": self.size or None, "fit": self.fit, "rgb": self.sees_rgb}
        return {"input": asdict(self.config.input) | used, "features": {"channels": self.config.features.channels}}

    @property
    def sees_rgb(self) -> bool:
        return False

    def inputs(self, stacks: Sequence[Inputs]) -> Inputs:
        """What `preprocessing.scale` gave -> one batch, on the device."""
        moved = [Inputs(*(part.to(self.device) for part in stack)) for stack in stacks]
        return self.preprocessing.resize(moved) if self.size else Inputs(*map(torch.cat, zip(*moved, strict=True)))

    def batch_size(self, planes: int) -> int:
        """The most images at a time, where each has so many `planes`."""
        return self.config.batch_size if self.size or has_one_size(self.source) else 1

    def compute(self, work: Callable[[], Outputs], planes: int) -> Outputs:
        """Without gradients and in the config's precision, as a part of a job of so many `planes`."""
        with torch.no_grad(), hardware.autocast(self.device, self.precision), hardware.tf32(self.device):
            return work()

    def on(self, source: Source) -> Self:
        self.source = source
        return self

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
        planes, places = len(self.channels), np.column_stack([rows["shard"], rows["slot"]])
        pixels = planes * np.multiply(rows["height"], rows["width"], dtype=np.int64)
        batches = [places[part] for part in batch_slices(pixels.tolist(), self.batch_size(planes))]
        read = _Read(self.source, batches, self.source.channel_indices(self.channels), self.preprocessing)
        workers = hardware.pick_workers(self.config.workers, self.device)
        for stacks in stream(read, range(len(batches)), workers, self.device):
            outputs = self.compute(partial(forward or self, self.inputs(stacks)), len(rows) * planes)
            yield {name: values.float() for name, values in outputs.items()}

    def values_per_plane(self, blocks: int) -> int:
        """The most features of one channel, from so many of a ViT's `blocks`."""
        return self.width

    def rows_at_a_time(self, blocks: int, apart: bool) -> int:
        """For features from so many `blocks`, with the channels `apart` or averaged."""
        groups = len(self.channels) if apart and not self.joins_channels else 1
        return int(np.clip(MAX_VALUES // (groups * self.values_per_plane(blocks)), 1, MAX_ROWS))


def join_channels(features: Tensor, choice: FeatureConfig) -> Tensor:
    return hardware.widen(features).mean(dim=1, keepdim=True) if choice.channels == "mean" else features


def join_grids(grids: Tensor, choice: FeatureConfig) -> Tensor:
    """(B, C, rows, columns, F) -> (B, rows, columns, C F), or the channels' mean."""
    return join_channels(grids, choice).movedim(1, 3).flatten(3)


@dataclass
class _Read:
    """Gives a batch by its number, scaled. Loader workers get this, and not the model."""

    source: Source
    batches: Sequence[np.ndarray]  # (n, 2) each: shard and slot
    channels: Sequence[int]
    preprocessing: Preprocessing

    def __call__(self, number: int) -> list[Inputs]:
        places = self.batches[number].tolist()
        return self.preprocessing.scale([self.source.read_valid(shard, slot, self.channels) for shard, slot in places])
