"""Weights as a torch module that takes images in their stored units."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from icvit import config as configs
from icvit.data.images import fit_square
from icvit.data.shards import Channel
from icvit.errors import UserError, require
from icvit.evaluation.config import EmbedConfig
from icvit.evaluation.encoder import Pace, fill_absent_channels
from icvit.models.channel_vit import ChannelViT
from icvit.models.kernels import use_kernel
from icvit.models.pooling import Pooled, Tokens
from icvit.weights.description import Description
from icvit.weights.matching import choose_scaling, finetuned_source, match_source, read_statistics
from icvit.weights.store import Weights, load_weights

Image = np.ndarray | Tensor  # (C, H, W)
Batch = Image | Sequence[Image]  # (B, C, H, W), or images of any sizes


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
    description, stats, source = loaded.description, str(stats) if stats else config.stats, source or config.source
    require(not isinstance(channels, str), f"channels must be a list of names, such as {str(channels).split(',')}.")
    names = list(channels or config.channels or _default_channels(description, stats, source))
    require(len(set(names)) == len(names), f"A channel is named twice in {names}.")
    scaling = choose_scaling(description, None, names, stats, source)
    if scaling is None:
        raise UserError(
            f"{weights} has no statistics for {', '.join(names) or 'your channels'}. Say how to scale them: "
            'stats="per-image", or stats= a shard folder or a JSON file.'
        )
    matched = match_source(description, names, source) if scaling.origin.startswith("weights:") else None
    trained = description.sources.index(finetuned_source(description, names, source)) if description.finetuned else 0
    return Model(loaded, names, scaling.statistics, config, trained, matched.dtype if matched and not source else None)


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
    """Scales and resizes images as `icvit embed` does, and gives their features. NaN marks missing pixels."""

    moments: Tensor | None  # (3, C, 1, 1): means, standard deviations and root mean squares

    def __init__(
        self,
        weights: Weights,
        channels: Sequence[str],
        statistics: Sequence[Channel] | None,
        config: EmbedConfig,
        trained_source: int = 0,
        stored_dtype: str | None = None,
    ) -> None:
        """Use `load`. Without `statistics` each plane is scaled by its own. Integers must be of the `stored_dtype`."""
        super().__init__()
        self.description, self.config, self.channels = weights.description, config, list(channels)
        self.trained_source, self.stored_dtype = trained_source, stored_dtype
        self.network = weights.model()
        backbone = self.description.backbone
        most = None if self.description.finetuned else config.input.max_size
        self.size = config.input.size or min(backbone.image_size, most or backbone.image_size)
        self.grid = backbone.grid(self.size, "input.size")
        require(config.features.blocks <= backbone.depth, f"features.blocks can be at most {backbone.depth}.")
        self.classes = self.description.sources[trained_source].classes if self.description.finetuned else []
        fused = self.description.sources[0].channel_names if backbone.in_channels > 1 else []
        require(not fused or set(channels) <= set(fused), f"This early-fusion model reads {', '.join(fused)}.")
        self.slots = [fused.index(name) for name in channels if fused]
        self.register_buffer("moments", None)
        if statistics:
            self.scale_by(np.array([c.mean for c in statistics]), np.array([c.std for c in statistics]))
        self.eval()

    def scale_by(self, mean: np.ndarray, std: np.ndarray) -> None:
        """From now on, standardise the channels with these (C,) statistics."""
        moments = np.stack([mean, np.where(std == 0, 1, std), np.hypot(mean, std)])[..., None, None]
        self.moments = torch.tensor(moments, dtype=torch.float32, device=next(self.parameters()).device)

    def forward(self, images: Batch) -> Tensor:
        """(B, F): a row of `icvit embed` for each image."""
        if isinstance(self.network, ChannelViT):
            return self.classify(images)[0].feature
        features = self.channel_features(images)
        return features.mean(dim=1) if self.config.features.channels == "mean" else features.flatten(1)

    def channel_features(self, images: Batch) -> Tensor:
        """(B, C, F); of a finetuned model, each channel's mean patch token. Models that fuse channels have C = 1."""
        if isinstance(self.network, ChannelViT):
            return self.tokens(images).patches.mean(dim=2)
        return self.network.features(self.prepare(images), self.config.features.blocks, self.config.features.mean_patch)

    def patch_features(self, images: Batch) -> Tensor:
        """(B, C, rows, columns, D)."""
        return rearrange(self.tokens(images).patches, "b c (h w) d -> b c h w d", h=self.grid)

    def logits(self, images: Batch) -> Tensor:
        """(B, len(self.classes)), of a finetuned model."""
        return self.classify(images)[1]

    def embed(self, images: Batch) -> np.ndarray:
        """The features of any number of images as NumPy: in batches, and in the precision of `icvit embed`."""
        _require_batch(images)
        device = next(self.parameters()).device
        use_kernel(self.config.attention, device)
        pace = Pace(self.config, self.description.backbone, device, len(images), len(images[0]), self.grid**2 + 1)
        with pace.computing():
            starts = range(0, len(images), pace.batch_size)
            return torch.cat([self(images[at : at + pace.batch_size]).float().cpu() for at in starts]).numpy()

    def tokens(self, images: Batch) -> Tokens:
        """The last block's output, after the final norm."""
        network, planes = self.network, self.prepare(images)
        if isinstance(network, ChannelViT):
            ids = network.ids_of(self.trained_source, self.channels)
            patches = network.project(planes, ids, self.trained_source) + network.embeddings(planes, ids)
            return network.encode(patches, self.trained_source)
        tokens = network.encode(network.prepend(network.patch_embed(planes) + network.positions(self.size, self.size)))
        return Tokens(tokens[:, :, : network.leading], tokens[:, :, network.leading :])

    def prepare(self, images: Batch) -> Tensor:
        """What the network is given: standardised (B, C, size, size), on its device."""
        _require_batch(images)
        stacks = [images] if isinstance(images, np.ndarray | Tensor) else [image[None] for image in images]
        settings, parameter = self.config.input, next(self.parameters())
        scaled = (self._standardize(self._as_floats(stack).to(parameter.device)) for stack in stacks)
        planes = torch.cat([fit_square(stack, self.size, settings.fit, settings.interpolation) for stack in scaled])
        if self.slots:
            planes = fill_absent_channels(planes, self.slots, self.description.backbone.in_channels)
        return planes.to(parameter.dtype)

    def classify(self, images: Batch) -> tuple[Pooled, Tensor]:
        """A finetuned model's pooled feature, with its `channel_weights` if it has any, and its logits."""
        if not isinstance(self.network, ChannelViT):
            raise UserError("These weights have no classifier. Finetune them first.")
        ids = self.network.ids_of(self.trained_source, self.channels)
        return self.network(self.prepare(images), ids, self.trained_source)

    def _as_floats(self, stack: Image) -> Tensor:
        count = len(self.channels) if self.moments is None else self.moments.shape[1]
        require(
            count in (0, stack.shape[1]),
            f"The model expects {count} channels ({', '.join(self.channels) or 'unnamed'}), and an image has the shape "
            f"{tuple(stack.shape[1:])}. Give (C, H, W), or name the image's channels with channels=[...].",
        )
        dtype = stack.dtype.name if isinstance(stack, np.ndarray) else str(stack.dtype).removeprefix("torch.")
        require(
            self.stored_dtype in (None, dtype) or "float" in dtype,
            f"The weights' statistics are of {self.stored_dtype} images, and these are {dtype}. Give stats=, or "
            "convert them to float if they are in the same units.",
        )
        return stack.float() if isinstance(stack, Tensor) else torch.tensor(np.ma.filled(stack.astype("f4"), np.nan))

    def _standardize(self, planes: Tensor) -> Tensor:
        """As `data.scaling.standardize`, in a form that runs on the device and passes gradients."""
        planes = torch.where(planes.isfinite(), planes, torch.nan)
        if self.moments is not None:
            mean, std, usual = self.moments
            if self.description.normalize == "exposure":
                own = planes.detach().double().square().nanmean(dim=(2, 3), keepdim=True).sqrt()
                planes = planes * torch.where(own * usual > 0, usual / own, 1).float()
            return ((planes - mean) / std).nan_to_num(0)
        centred = planes.double() - planes.detach().double().nanmean(dim=(2, 3), keepdim=True)
        std = centred.detach().square().nanmean(dim=(2, 3), keepdim=True).sqrt()
        return (centred / torch.where(std > 0, std, 1)).nan_to_num(0).float()


def _require_batch(images: Batch) -> None:
    require(len(images), "There are no images to embed.")
    shapes = [images.shape[1:]] if isinstance(images, np.ndarray | Tensor) else [np.shape(image) for image in images]
    require(
        all(len(shape) == 3 for shape in shapes),
        "Give images as (B, C, H, W), or as a list of (C, H, W). For one image, give [image].",
    )
