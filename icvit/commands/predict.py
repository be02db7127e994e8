"""`icvit predict`: a finetuned model applied to images, as a table or as maps."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from icvit import config as configs
from icvit import distributed, hardware
from icvit.commands.predict_maps import MapsJob
from icvit.commands.predict_request import PredictRequest
from icvit.commands.predict_table import TableJob
from icvit.errors import require
from icvit.inference.config import PredictConfig
from icvit.weights.store import load_weights


def predict(
    *settings: str,
    weights: str | Path,
    data: str | Path,
    out: str | Path,
    channels: Sequence[str] | None = None,
    overwrite: bool = False,
    **reading: Any,
) -> Path:
    """Write a table (.parquet or .csv) of classes or numbers, or else a map (.tif) or a folder of maps.

    For image files, `reading` takes `axes`, `reduce`, `nodata`, `upsample`, `as_stored` and `pattern`, as `shards`
    does. The same call again resumes.
    """
    out, device = Path(out).expanduser(), hardware.find_device()
    with distributed.process_group(device):
        prepare(settings, device, weights, data, out, channels, overwrite, **reading).run()
    return out


def prepare(
    settings: Sequence[str],
    device: torch.device,
    weights: str | Path,
    data: str | Path,
    out: Path,
    channels: Sequence[str] | None,
    overwrite: bool,
    **reading: Any,
) -> MapsJob | TableJob:
    """Finds the command's mistakes, and writes nothing to `out`."""
    config, loaded = configs.load(PredictConfig, settings), load_weights(weights)
    require(
        loaded.description.finetuned,
        f"{weights} is not finetuned, so it predicts nothing. Run `icvit finetune`, or take its features with `embed`.",
    )
    names = list(channels or config.channels)
    job = MapsJob if loaded.description.target().per_pixel else TableJob
    given = {name: value for name, value in reading.items() if value is not None and value is not False}
    return job(PredictRequest(loaded, str(data), out, names, config, device, overwrite, given))
