"""`icvit eval`: scores of weights on labelled data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from icvit import config as configs
from icvit import distributed, hardware
from icvit.console import say
from icvit.data.shards import Source
from icvit.errors import require, suggest
from icvit.evaluation import frozen
from icvit.evaluation.accuracy import accuracy
from icvit.evaluation.config import EvalConfig, Split
from icvit.evaluation.learned import scorable
from icvit.evaluation.results import about_weights, save_result
from icvit.evaluation.subsets import subsets
from icvit.files import Addresses, each_address
from icvit.inference.features import Features
from icvit.inference.opening import open_encoder
from icvit.packing.ownership import SKIPPED
from icvit.packing.sources import open_sources
from icvit.weights.store import Weights, load_weights

PROTOCOLS = {
    "knn": frozen.knn,
    "linear": frozen.linear,
    "accuracy": lambda features, split, config: accuracy(features.encoder, split, config),
    "subsets": subsets,
}


def evaluate(
    protocol: str,
    *settings: str,
    weights: Addresses,
    data: Addresses,
    split: Split = "test",
    channels: Sequence[str] | None = None,
) -> list[dict[str, Any]]:
    """One result for each of `weights` on each source."""
    require(protocol in PROTOCOLS, f"'{protocol}' is not a protocol. {suggest(protocol, PROTOCOLS)}")
    require(split in ("val", "test"), f"split is '{split}'. Choose val or test.")
    config = configs.load(EvalConfig, settings)
    require(protocol in ("knn", "linear") or not config.fractions, "fractions only applies to knn and linear.")
    partial = config.partial if not channels and protocol != "subsets" else None
    device, results = hardware.find_device(), []
    with distributed.process_group(device):
        sources = open_sources(data)
        for source in sources:
            source.channel_indices(partial)  # a wrong name should not wait for the first score
            if (skipped := Path(source.address) / SKIPPED).exists():
                say(f"{source.name} lacks the images listed in {skipped}, and is scored without them.")
        for loaded in [load_weights(address) for address in each_address(weights)]:
            for source in sources:
                result = _score(protocol, loaded, source, channels, split, config, device)
                if partial:
                    result["partial"] = _score(protocol, loaded, source, partial, split, config, device)
                results.append(result)
    return results


def _score(
    protocol: str,
    weights: Weights,
    source: Source,
    channels: Sequence[str] | None,
    split: Split,
    config: EvalConfig,
    device: torch.device,
) -> dict[str, Any]:
    own_classifier = protocol == "accuracy" or (protocol == "subsets" and weights.description.finetuned)
    require(not (own_classifier and config.folds), "folds needs a classifier to fit anew. Use it with knn or linear.")
    source = scorable(weights, source, split, config)
    encoder, scaling = open_encoder(weights, source, channels, config, device, self_contained=True)
    scores = PROTOCOLS[protocol](Features(encoder, weights.fingerprint if config.cache else None), split, config)
    result = {
        "protocol": protocol,
        **about_weights(weights),
        "source": source.name,
        "data_fingerprint": source.fingerprint,
        "channels": encoder.channels,
        "split": "folds" if config.folds else split,
        "stats": scaling,
        **scores,
    }
    save_result(result, weights, config)
    return result
