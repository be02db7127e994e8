"""What `embed` and `eval` share: weights, data and settings, joined into an encoder."""

from collections.abc import Sequence

import torch

from icvit import hardware
from icvit.data.shards import Source
from icvit.errors import UserError
from icvit.inference.config import EmbedConfig
from icvit.inference.encoder import Encoder
from icvit.models.kernels import use_kernel
from icvit.weights.matching import choose_scaling, finetuned_source, own_source
from icvit.weights.store import Weights


def open_encoder(
    weights: Weights,
    source: Source,
    channels: Sequence[str] | None,
    config: EmbedConfig,
    device: torch.device,
    self_contained: bool,
) -> tuple[Encoder, str]:
    """The encoder, and where its scaling comes from.

    A `self_contained` job compares the source only with itself, so it may scale it by its own statistics unasked.
    """
    description = weights.description
    names = [source.channel_names[index] for index in source.channel_indices(channels or config.channels)]
    chosen = config.source or (own_source(description, source) if self_contained else None)
    trained = description.sources.index(finetuned_source(description, names, chosen)) if description.finetuned else 0
    scaling = choose_scaling(description, source, names, config.stats, chosen)
    if scaling is None and self_contained:
        scaling = choose_scaling(description, source, names, "data", chosen)
    if scaling is None:
        raise UserError(
            f"{weights.address} has no statistics for the {source.manifest.dtype} channels {', '.join(names)} of "
            f"{source.name}. Say how to scale them: stats=SHARD_FOLDER or stats=FILE.json to scale several sets alike, "
            "stats=data for this set's own, stats=per-image, or source=NAME for a trained source's."
        )
    use_kernel(config.attention, device)
    model = weights.model().to(device, hardware.weight_dtype(hardware.pick_precision(config.precision, device)))
    encoder = Encoder(model, description, names, scaling.statistics, config, trained, scaling.nodata, source=source)
    return encoder, scaling.origin
