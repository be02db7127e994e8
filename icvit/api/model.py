"""Weights as a torch module that takes images in their stored units."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from icvit import config as configs
from icvit.api.arrays import Batch, Image, as_images, require_units
from icvit.data.images import Inputs, batch_slices
from icvit.errors import UserError, require
from icvit.inference.config import OVERLAP, EmbedConfig
from icvit.inference.encoders.base import Outputs
from icvit.inference.frozen_model import FrozenModel
from icvit.inference.maps import class_values, label_strips, whole_maps
from icvit.inference.tiling import Scene
from icvit.models.kernels import use_kernel
from icvit.models.pooling import Tokens
from icvit.weights.description import Description
from icvit.weights.matching import choose_scaling, finetuned_source, match_source, read_statistics
from icvit.weights.store import Weights, load_weights


def load(
    weights: str | Path,
    *settings: str,
    channels: Sequence[str] | None = None,
    stats: str | Path | None = None,
    source: str | None = None,
) -> "Model":
    """The model at `weights`, on the CPU and in evaluation mode, for images that have these `channels` in this order.

    They default to those of the trained `source`, or of the only one. `stats` scales channels that the weights do not
    know: a shard folder, a JSON file or "per-image". `settings` are those of `icvit embed`, such as "input.size=96".
    """
    loaded, config = load_weights(weights), configs.load(EmbedConfig, settings)
    return open_model(loaded, config, channels, str(stats) if stats else config.stats, source or config.source)


def open_model(
    loaded: Weights, config: EmbedConfig, channels: Sequence[str] | None, stats: str | None, source: str | None
) -> "Model":
    description = loaded.description
    require(not isinstance(channels, str), f"channels must be a list of names, such as {str(channels).split(',')}.")
    names = list(channels or config.channels or _default_channels(description, stats, source))
    require(len(set(names)) == len(names), f"A channel is named twice in {names}.")
    trained = description.sources.index(finetuned_source(description, names, source)) if description.finetuned else 0
    scaling = choose_scaling(description, None, names, stats, source)
    if scaling is None:
        raise UserError(
            f"{loaded.address} has no statistics for {', '.join(names) or 'your channels'}. Say how to scale them: "
            'stats="per-image", or stats= a shard folder or a JSON file.'
        )
    inference = FrozenModel(loaded.model(), description, names, scaling.statistics, config, trained, scaling.nodata)
    return Model(inference, scaling.dtype)


def _default_channels(description: Description, stats: str | None, source: str | None) -> list[str]:
    """Empty where any number of channels may be given, as each is scaled and embedded on its own."""
    if stats not in (None, "data", "per-image"):
        return [channel.name for channel in read_statistics(Path(str(stats)).expanduser())]
    needs_names = description.finetuned or description.backbone.in_channels > 1
    if not (needs_names or source) and (stats or description.normalize == "per-image" or not description.sources):
        return []
    require(
        source or len(description.sources) == 1,
        f"These weights know the sources {', '.join(known.name for known in description.sources)}. "
        "Say what your images hold, with channels=[...] or source=.",
    )
    trained = match_source(description, [], source)
    return trained.channel_names if trained else []


class Model(nn.Module):
    """Scales and resizes images as `icvit embed` does, and gives their features. NaN marks missing pixels.

    Calling it records gradients. Its other methods do so only after `train()`, or for images that require them.
    """

    def __init__(self, inference: FrozenModel, trained_dtype: str | None = None) -> None:
        """Use `load`. With a `trained_dtype` the statistics are the weights' own, and other units are refused."""
        super().__init__()
        self.inference, self.network, self.trained_dtype = inference, inference.model, trained_dtype
        self.description, self.channels, self.classes = inference.description, inference.channels, inference.classes
        self.eval()

    def forward(self, images: Batch) -> Tensor:
        """(B, F): a row of `icvit embed` for each image."""
        return self._apply_to(self._checked(images), self.inference)["features"].flatten(1)

    def embed(self, images: Batch) -> np.ndarray:
        """The features of any number of images as NumPy, in the precision of `icvit embed`."""
        return self._computed(images, "features").numpy()

    def _computed(self, images: Batch, output: str) -> Tensor:
        """(B, n) on the CPU, as the commands compute it."""
        inference, checked = self.inference, self._checked(images)
        use_kernel(inference.config.attention, inference.device)

        def compute(inputs: Inputs) -> Outputs:
            outputs = inference.compute(lambda: inference(inputs), len(checked) * len(checked[0]))
            return {output: outputs[output].flatten(1).float().cpu()}

        return self._apply_to(checked, compute)[output]

    def channel_features(self, images: Batch) -> Tensor:
        """(B, C, F); of a finetuned model, each channel's mean patch token. Models that fuse channels have C = 1."""
        inference, apart = self.inference, replace(self.inference.config.features, channels="concat")
        if self.description.finetuned:
            return self._infer(images, lambda inputs: {"mean": inference.tokens(inputs).patches.mean(dim=2)})["mean"]
        return self._infer(images, lambda inputs: inference(inputs, apart))["features"]

    def patch_features(self, images: Batch) -> Tensor:
        """(B, C, rows, columns, D)."""
        return rearrange(self.tokens(images).patches, "b c (h w) d -> b c h w d", h=self.inference.grid)

    def tokens(self, images: Batch) -> Tokens:
        """The last block's output, after the final norm."""
        return Tokens(**self._infer(images, lambda inputs: self.inference.tokens(inputs)._asdict()))

    def logits(self, images: Batch) -> Tensor:
        """(B, len(self.classes)), of a finetuned model."""
        return self.classify(images)["logits"]

    def classify(self, images: Batch) -> Outputs:
        """A finetuned model's `features`, `logits` and, if its pooling has them, `channel_weights`."""
        self._require_one_prediction()
        return self._infer(images, self.inference)

    def predict(self, images: Batch, overlap: float = OVERLAP) -> np.ndarray | list[np.ndarray]:
        """As `icvit predict`: a class name, a number or a map (H, W) for one image (C, H, W), or one for each of many.

        A map holds the values of the label rasters. Maps of images that differ in size come as a list.
        """
        if getattr(images, "ndim", 0) == 3:
            return self.predict([images], overlap)[0]  # type: ignore[list-item]
        if not self.inference.target.per_pixel:
            columns = [values for name, values in self.predict_columns(images).items() if name.startswith("prediction")]
            return columns[0] if len(columns) == 1 else np.column_stack(columns)
        require(0 <= overlap < 1, f"overlap is a share of a window, from 0 to below 1, and not {overlap}.")
        inference, checked = self.inference, self._checked(images)
        use_kernel(inference.config.attention, inference.device)
        scenes = [Scene.of(image, inference.nodata) for image in checked]
        values, pixels = class_values(self.classes, inference.nodata)[0], sum(s.height * s.width for s in scenes)
        maps = [values[labels] for labels in whole_maps(label_strips(inference, scenes, pixels, overlap))]
        return np.stack(maps) if len({each.shape for each in maps}) == 1 else maps

    def predict_columns(self, images: Batch) -> dict[str, np.ndarray]:
        """The columns that `icvit predict` adds to a table: the predictions, and each class's probability."""
        self._require_one_prediction()
        columns = self.inference.predicted_columns(self._computed(images, "logits"))
        return {name: np.asarray(values) for name, values in columns.items()}

    def _require_one_prediction(self) -> None:
        require(not self.inference.target.per_pixel, "These weights predict a class for every pixel. Use `predict`.")
        require(self.description.finetuned, "These weights have no classifier. Finetune them first.")

    def prepare(self, images: Batch) -> Tensor:
        """The planes that the network is given: scaled (B, C, size, size), on its device."""
        return self._infer(images, Inputs._asdict)["planes"]

    def levels(self, images: Batch) -> Tensor:
        """(B, C, L): how bright each plane is. L is 0 for weights whose scaling has no levels."""
        return self._infer(images, Inputs._asdict)["levels"]

    def _checked(self, batch: Batch) -> list[Image]:
        statistics = self.inference.statistics
        images = as_images(batch, [channel.name for channel in statistics] if statistics else self.channels)
        if statistics and self.trained_dtype:
            require_units(images, statistics, self.trained_dtype, self.inference.nodata)
        return images

    def _infer(self, batch: Batch, function: Callable[[Inputs], Outputs]) -> Outputs:
        images = self._checked(batch)
        learns = self.training or any(isinstance(image, Tensor) and image.requires_grad for image in images)
        with nullcontext() if learns else torch.no_grad():
            return self._apply_to(images, function)

    def _apply_to(self, images: list[Image], function: Callable[[Inputs], Outputs]) -> Outputs:
        """In batches, as the commands make them."""
        inference, pixels = self.inference, (image.shape[0] * image.shape[1] * image.shape[2] for image in images)
        parts = [
            function(inference.inputs(inference.preprocessing.scale(images[part])))
            for part in batch_slices(pixels, inference.batch_size(len(images[0])))
        ]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
