"""`icvit embed`: a Parquet table with a row of features for every image."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from icvit import __version__, distributed, hardware
from icvit import config as configs
from icvit.console import progress, say
from icvit.errors import require
from icvit.evaluation.config import EmbedConfig
from icvit.evaluation.encoder import Encoder
from icvit.exporting.embeddings import metadata_columns, output_columns
from icvit.exporting.parts import PartedTable, record_in
from icvit.jobs.encoders import open_encoder
from icvit.jobs.sources import open_sources
from icvit.weights.store import Weights, load_weights

FORMAT_VERSION = 1
ROWS_AT_A_TIME = 4096  # the most that is held in memory, and lost to an interruption


def embed(
    *settings: str, weights: str | Path, data: str | Path, out: str | Path, channels: Sequence[str] | None = None
) -> Path:
    """Write the features of every row of `data`, in the order of its listing. The same call again resumes."""
    config, out = configs.load(EmbedConfig, settings), Path(out).expanduser()
    device = hardware.pick_device()
    with distributed.process_group(device):
        table, encoder = prepare(config, device, weights, data, out, channels)
        if table.is_whole():
            say(f"{out} already holds these features.")
            return out
        if out.exists():
            say(f"{out} holds features of other weights, data or settings. It is replaced once the new ones are whole.")
        _fill(table, encoder)
    say(f"Wrote {encoder.source.count():,} rows to {out}")
    return out


def prepare(
    config: EmbedConfig,
    device: torch.device,
    weights: str | Path,
    data: str | Path,
    out: Path,
    channels: Sequence[str] | None,
) -> tuple[PartedTable, Encoder]:
    """Finds the command's mistakes, and writes nothing to `out`."""
    require(out.suffix == ".parquet", f"--out {out} must end in .parquet.")
    require(not out.exists() or record_in(out), f"{out} exists and icvit did not write it. Choose another --out.")
    loaded, (source, *others) = load_weights(weights), open_sources(data)
    require(not others, f"{data} holds several sources, whose channels may differ. Embed them one at a time.")
    encoder, scaling = open_encoder(loaded, source, channels, config, device, self_contained=False)
    return PartedTable(out, _record(loaded, encoder, scaling)), encoder


def _record(weights: Weights, encoder: Encoder, scaling: str) -> dict[str, Any]:
    """All that decides the features. Batch size, workers and the number of processes may change on a resume."""
    config, source = encoder.config, encoder.source
    return {
        "format_version": FORMAT_VERSION,
        "icvit_version": __version__,
        "weights": {"address": weights.address, "fingerprint": weights.fingerprint},
        "data": {"name": source.name, "fingerprint": source.fingerprint, "channels": encoder.channels},
        "stats": {"origin": scaling, "channels": [asdict(channel) for channel in encoder.statistics or []]},
        "settings": {
            "input": asdict(config.input),
            "features": asdict(config.features),
            "source": config.source,
            "precision": encoder.precision,
        },
    }


def _fill(table: PartedTable, encoder: Encoder) -> None:
    rows, done = encoder.source.table(), table.rows_done()
    distributed.barrier()  # all have looked before any writes
    if done:
        say(f"Resuming after row {done:,}.")
    with progress(f"Embedding {encoder.source.name}", len(rows), done) as advance:
        for start in range(done, len(rows), ROWS_AT_A_TIME):
            computed = output_columns(encoder, encoder.run(rows.slice(start, ROWS_AT_A_TIME), advance))
            if distributed.rank() == 0:
                about = metadata_columns(rows, taken=computed).items()
                table.add(pa.table({name: column.slice(start, ROWS_AT_A_TIME) for name, column in about} | computed))
    if distributed.rank() == 0:
        table.finish()
