"""`icvit embed`: a Parquet table with a row of features for every image."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pyarrow as pa
import torch

from icvit import __version__, distributed, hardware
from icvit import config as configs
from icvit.console import progress, say
from icvit.errors import require
from icvit.exporting.embeddings import metadata_columns, output_columns
from icvit.exporting.parts import PartedTable, Record
from icvit.inference.config import EmbedConfig
from icvit.inference.encoder import Encoder
from icvit.inference.opening import open_encoder
from icvit.packing.entries import digest
from icvit.packing.sources import open_sources
from icvit.weights.store import Weights, load_weights

FORMAT_VERSION = 1


def embed(
    *settings: str,
    weights: str | Path,
    data: str | Path,
    out: str | Path,
    channels: Sequence[str] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the features of every row of `data`, in the order of its listing. The same call again resumes."""
    config, out = configs.load(EmbedConfig, settings), Path(out).expanduser()
    device = hardware.find_device()
    with distributed.process_group(device):
        table, encoder = prepare(config, device, weights, data, out, channels, overwrite)
        if table.is_whole():
            say(f"{out} already holds these features.")
            return out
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
    overwrite: bool = False,
) -> tuple[PartedTable, Encoder]:
    """Finds the command's mistakes, and writes nothing to `out`."""
    require(out.suffix == ".parquet", f"--out {out} must end in .parquet.")
    loaded, (source, *others) = load_weights(weights), open_sources(data)
    require(not others, f"{data} holds several sources, whose channels may differ. Embed them one at a time.")
    encoder, scaling = open_encoder(loaded, source, channels, config, device, self_contained=False)
    table = PartedTable(out, _record(loaded, encoder, scaling), partial(_deciding, encoder), overwrite)
    table.is_whole()
    return table, encoder


def _record(weights: Weights, encoder: Encoder, scaling: str) -> Record:
    """How the features came about. Batch size, workers and the number of processes may change on a resume."""
    source = encoder.source
    return {
        "format_version": FORMAT_VERSION,
        "icvit_version": __version__,
        "weights": {"address": weights.address, "fingerprint": weights.fingerprint},
        "data": {"name": source.name, "fingerprint": source.fingerprint, "channels": encoder.channels},
        "stats": {"origin": scaling, "channels": [asdict(channel) for channel in encoder.statistics or []]},
        "settings": encoder.settings() | {"source": encoder.config.source, "precision": encoder.precision},
    }


def _deciding(encoder: Encoder, record: Record) -> Record:
    """Without what may differ between tables of equal rows: paths, versions, and how square images are made square."""
    settings, manifest = record["settings"], encoder.source.manifest
    entries = {
        "weights": record["weights"]["fingerprint"],
        "data": record["data"]["fingerprint"],
        "channels": record["data"]["channels"],
        "stats": digest(record["stats"]["channels"])[:8],
        **{f"{section}.{key}": value for section in ("input", "features") for key, value in settings[section].items()},
        **{key: settings[key] for key in ("source", "precision")},
    }
    return entries | ({"input.fit": None} if len({*manifest.height, *manifest.width}) == 1 else {})


def _fill(table: PartedTable, encoder: Encoder) -> None:
    rows, done = encoder.source.table(), table.rows_done()
    count = encoder.rows_at_a_time(encoder.config.features.blocks, encoder.config.features.channels == "concat")
    distributed.barrier()  # all have looked before any writes
    if done:
        say(f"Resuming after row {done:,}.")
    with progress(f"Embedding {encoder.source.name}", len(rows), done) as advance:
        for start in range(done, len(rows), count):
            computed = output_columns(encoder, encoder.run(rows.slice(start, count), advance))
            if distributed.rank() == 0:
                about = metadata_columns(rows, taken=computed).items()
                table.add(pa.table({name: column.slice(start, count) for name, column in about} | computed))
    if distributed.rank() == 0:
        table.finish()
