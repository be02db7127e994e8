"""`icvit eval`: scores of weights on labelled data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from icvit import config as configs
from icvit import distributed, hardware
from icvit.evaluation import frozen
from icvit.evaluation.config import EvalConfig
from icvit.jobs.encoders import open_encoder
from icvit.jobs.shards import open_sources
from icvit.weights.store import load_weights

PROTOCOLS = {"knn": frozen.knn, "linear": frozen.linear}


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
                encoder, scaling = open_encoder(loaded, source, channels, config, device, self_contained=True)
                about = {"weights": loaded.address, "source": source.name, "channels": encoder.channels}
                scores = PROTOCOLS[protocol](encoder, split, config)
                results.append({"protocol": protocol, **about, "split": split, **scores, "stats": scaling})
    return results
