"""`icvit eval`: scores of weights on labelled data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from icvit import config as configs
from icvit import distributed, hardware
from icvit.data.shards import Source
from icvit.evaluation import frozen
from icvit.evaluation.accuracy import accuracy
from icvit.evaluation.config import EvalConfig
from icvit.jobs.encoders import open_encoder
from icvit.jobs.sources import open_sources
from icvit.weights.store import Weights, load_weights

PROTOCOLS = {"knn": frozen.knn, "linear": frozen.linear, "accuracy": accuracy}


def evaluate(
    protocol: str,
    *settings: str,
    weights: Sequence[str | Path],
    data: Sequence[str | Path],
    split: frozen.Split = "test",
    channels: Sequence[str] | None = None,
) -> list[dict[str, Any]]:
    """One result for each of `weights` on each source."""
    config = configs.load(EvalConfig, settings)
    device = hardware.pick_device()
    results = []
    with distributed.process_group(device):
        sources = open_sources([str(address) for address in data])
        for loaded in [load_weights(address) for address in weights]:
            for source in sources:
                result = _score(protocol, loaded, source, channels, split, config, device)
                if config.partial and not channels:
                    result["partial"] = _score(protocol, loaded, source, config.partial, split, config, device)
                results.append(result)
    return results


def _score(
    protocol: str,
    weights: Weights,
    source: Source,
    channels: Sequence[str] | None,
    split: frozen.Split,
    config: EvalConfig,
    device: torch.device,
) -> dict[str, Any]:
    encoder, scaling = open_encoder(weights, source, channels, config, device, self_contained=True)
    about = {"protocol": protocol, "weights": weights.address, "source": source.name, "channels": encoder.channels}
    return about | {"split": split, **PROTOCOLS[protocol](encoder, split, config), "stats": scaling}
