"""icvit's own ViTs as encoders. Commands and the Python API both go through this."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from icvit import compiler
from icvit.data.images import Inputs
from icvit.data.scaling import level_count
from icvit.data.shards import Channel
from icvit.errors import require
from icvit.inference.config import EmbedConfig, FeatureConfig
from icvit.inference.encoders.base import Encoder, Outputs, join_channels, join_grids
from icvit.models.channel_vit import ChannelViT
from icvit.models.levels import level_features
from icvit.models.pooling import Tokens
from icvit.models.vit import ViT
from icvit.weights.description import Description

# A batch's tokens times their width. On a CPU larger ones fall out of the cache and run slower; a GPU's take 4 GB.
BATCH_VALUES = {"cpu": 2**21, "cuda": 2**27}


@dataclass(eq=False, repr=False)
class FrozenModel(Encoder):
    model: ViT | ChannelViT
    description: Description
    channels: list[str]
    statistics: Sequence[Channel] | None
    config: EmbedConfig
    trained_source: int = 0  # of a finetuned model: whose channel embeddings and classes apply
    nodata: float | None = None

    def __post_init__(self) -> None:
        description, config, channels = self.description, self.config, self.channels
        self.compiles_well: bool | None = None  # on a GPU, once the first compiled batch has been checked
        self.classes = description.sources[self.trained_source].classes if description.finetuned else []
        self.target = description.target()
        backbone = description.backbone
        self.size = config.input.size or self.trained_size(config.input.max_size)
        self.grid = backbone.grid(self.size, "input.size")
        self.width, self.normalize = backbone.width, description.normalize
        self.joins_channels = description.finetuned is not None or backbone.in_channels > 1
        self.fit = config.input.fit or description.fit
        if description.finetuned and not config.input.fit:
            self.span = description.sources[self.trained_source].span
        self.appends_levels = bool(level_count(description.normalize)) and not description.finetuned
        require(config.features.blocks <= backbone.depth, f"features.blocks can be at most {backbone.depth}.")
        fused = description.sources[0].channel_names if backbone.in_channels > 1 else []
        unknown = [name for name in channels if fused and name not in fused]
        require(not unknown, f"This early-fusion model reads {', '.join(fused)}, and not {', '.join(unknown)}.")
        self.slots = [fused.index(name) for name in channels if fused]

    def trained_size(self, cap: int | None) -> int:
        size = self.description.backbone.image_size
        return min(size, cap) if cap and not self.description.finetuned else size

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def sees_rgb(self) -> bool:
        return self.description.recipe.get("job") == "import" and bool(self.slots)

    def settings(self) -> dict[str, dict[str, Any]]:
        features = asdict(self.config.features)
        if not level_count(self.description.normalize):
            del features["levels"]
        elif features["levels"] is None:
            features["levels"] = True
        return super().settings() | {"features": features}

    def inputs(self, stacks: Sequence[Inputs]) -> Inputs:
        parameter, (planes, levels) = next(self.model.parameters()), super().inputs(stacks)
        if self.description.finetuned and self.config.features.levels is False:
            levels = torch.zeros_like(levels)  # as of a usual plane
        return Inputs(planes.to(parameter.dtype), levels.to(parameter.dtype))

    def __call__(self, inputs: Inputs, features: FeatureConfig | None = None) -> Outputs:
        if isinstance(self.model, ChannelViT):
            pooled, logits = self.model(inputs.planes, self.ids(), self.trained_source, inputs.levels)
            weights = {} if pooled.channel_weights is None else {"channel_weights": pooled.channel_weights}
            # Maps come from `pixel_logits`: these images may have been resized.
            return {
                "features": pooled.feature[:, None],
                **({} if self.target.per_pixel else {"logits": logits}),
                **weights,
            }
        choice = features or self.config.features
        found = self.model.features(self._in_slots(inputs.planes, make_up=True), choice.blocks, choice.mean_patch)
        if self.appends_levels and choice.levels is not False:
            levels = self._in_slots(inputs.levels, make_up=False)
            levels = rearrange(levels, "b (g c) l -> b g (c l)", g=found.shape[1])
            found = torch.cat([found, level_features(levels, self.description.backbone.width)], dim=2)
        return {"features": join_channels(found, choice)}

    def pixel_logits(self, inputs: Inputs) -> Tensor:
        return self.model(inputs.planes, self.ids(), self.trained_source, inputs.levels)[1]

    def grid_features(self, inputs: Inputs) -> Tensor:
        """The last block's patch tokens and, as those do not tell it, how bright the window was."""
        grids = join_grids(self.tokens(inputs).patches.unflatten(2, (self.grid, -1)), self.config.features)
        if not self.appends_levels or self.config.features.levels is False:
            return grids
        return torch.cat([grids, inputs.levels.flatten(1)[:, None, None].expand(*grids.shape[:3], -1)], dim=3)

    def predicted_columns(self, logits: Tensor) -> dict[str, Any]:
        require(logits.isfinite().all(), "The predictions are not all finite. Try precision=fp32.")
        return self.target.columns(logits, self.classes)

    def tokens(self, inputs: Inputs) -> Tokens:
        """The last block's output, after the final norm."""
        model, source = self.model, self.trained_source
        if isinstance(model, ChannelViT):
            return model.encode(model.embed(inputs.planes, self.ids(), source, inputs.levels), source)
        patches = model.patch_embed(self._in_slots(inputs.planes, make_up=True)) + model.positions(self.size, self.size)
        tokens = model.encode(model.prepend(patches))
        return Tokens(tokens[:, :, : model.leading], tokens[:, :, model.leading :])

    def ids(self) -> Tensor:
        """Of the channels, in a finetuned model."""
        assert isinstance(self.model, ChannelViT)
        return self.model.ids_of(self.trained_source, self.channels)

    def batch_size(self, planes: int) -> int:
        values = (1 if self.slots else planes) * (self.grid**2 + 1) * self.description.backbone.width
        return max(1, min(self.config.batch_size, BATCH_VALUES.get(self.device.type, BATCH_VALUES["cpu"]) // values))

    def compute(self, work: Callable[[], Outputs], planes: int) -> Outputs:
        """Compiled, if the job repays it."""
        flop = planes * self.description.backbone.flop(self.grid**2 + 1)
        compiled = self.compiles_well is not False and compiler.should_compile(self.config.compile, self.device, flop)
        if compiled and self.compiles_well is None and self.device.type == "cuda":
            compiled = self.compiles_well = compiler.agrees_with_plain(partial(super().compute, work, planes))
        with compiler.compiling(compiled):
            return super().compute(work, planes)

    def values_per_plane(self, blocks: int) -> int:
        return (blocks + 2) * self.width

    def narrowed(self, places: Sequence[int]) -> "FrozenModel":
        """The same model on some of its channels."""
        statistics = self.statistics and [self.statistics[n] for n in places]
        return replace(self, channels=[self.channels[n] for n in places], statistics=statistics).on(self.source)

    def _in_slots(self, values: Tensor, make_up: bool) -> Tensor:
        """For early fusion: (B, k, ...) -> (B, C, ...). Absent channels are 0, and the others may `make_up` for it."""
        if not self.slots:
            return values
        filled = values.new_zeros(len(values), self.description.backbone.in_channels, *values.shape[2:])
        filled[:, self.slots] = values * (filled.shape[1] / len(self.slots) if make_up else 1)
        return filled
