"""`icvit embed`: a Parquet table with a row of features for every image."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pyarrow as pa
import torch

from icvit import __version__, distributed, hardware
from icvit.console import progress, say
from icvit.errors import require
from icvit.exporting.embeddings import metadata_columns, output_columns
from icvit.exporting.parts import PartedTable, Record
from icvit.inference.config import EmbedConfig
from icvit.inference.encoders.base import Encoder, Outputs
from icvit.inference.feature_tables import shards_note
from icvit.inference.frozen_model import FrozenModel
from icvit.inference.opening import Given, NamedEncoder
from icvit.packing.entries import digest
from icvit.packing.sources import open_sources

FORMAT_VERSION = 1


def embed(
    *settings: str,
    weights: Given,
    data: str | Path,
    out: str | Path,
    channels: Sequence[str] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the features of every row of `data`, in the order of its listing. The same call again resumes."""
    out, device = Path(out).expanduser(), hardware.find_device()
    with distributed.process_group(device):
        table, encoder = prepare(settings, device, weights, data, out, channels, overwrite)
        if table.is_whole():
            say(f"{out} already holds these features.")
            return out
        fill(table, encoder, "Embedding", partial(output_columns, encoder))
    say(f"Wrote {encoder.source.count():,} rows to {out}")
    return out


def prepare(
    settings: Sequence[str],
    device: torch.device,
    weights: Given,
    data: str | Path,
    out: Path,
    channels: Sequence[str] | None,
    overwrite: bool = False,
) -> tuple[PartedTable, Encoder]:
    """Finds the command's mistakes, and writes nothing to `out`."""
    require(out.suffix == ".parquet", f"--out {out} must end in .parquet.")
    named = NamedEncoder(weights)
    config = named.configure(EmbedConfig, settings)
    named.load()
    source, *others = open_sources(data)
    require(not others, f"{data} holds several sources, whose channels may differ. Embed them one at a time.")
    encoder = named.open(source, channels, config, device, self_contained=False)
    table = PartedTable(out, record_of(named.title, encoder), partial(deciding, encoder), overwrite)
    table.is_whole()
    return table, encoder


def record_of(address: str, encoder: Encoder) -> Record:
    """How the features came about. Batch size, workers and the number of processes may change on a resume."""
    source = encoder.source
    fingerprint = encoder.fingerprint or distributed.on_first(
        lambda: uuid.uuid4().hex[:16]
    )  # a function may have changed
    return {
        "format_version": FORMAT_VERSION,
        "icvit_version": __version__,
        "weights": {"address": address, "fingerprint": fingerprint},
        "data": {"name": source.name, "fingerprint": source.fingerprint, "channels": encoder.channels},
        "stats": {
            "origin": encoder.scaling,
            "normalize": encoder.normalize,
            "channels": [asdict(channel) for channel in encoder.statistics or []],
        },
        "settings": encoder.settings() | {"source": encoder.config.source, "precision": encoder.precision},
    }


def deciding(encoder: Encoder, record: Record) -> Record:
    """Without what may differ between tables of equal rows: paths, versions, and how square images are made square."""
    settings, manifest = record["settings"], encoder.source.manifest
    entries = {
        "holds": record.get("holds", "features"),
        "weights": record["weights"]["fingerprint"],
        "data": record["data"]["fingerprint"],
        "channels": record["data"]["channels"],
        "stats": digest(record["stats"]["channels"])[:8],
        **{f"{section}.{key}": value for section in ("input", "features") for key, value in settings[section].items()},
        **{key: settings[key] for key in ("source", "precision")},
    }
    entries["input.rgb"] = bool(entries.get("input.rgb"))
    if isinstance(encoder, FrozenModel) and not entries["input.size"]:  # the first release noted only a chosen size
        entries["input.size"] = encoder.trained_size(entries["input.max_size"])
    return entries | ({"input.fit": None} if len({*manifest.height, *manifest.width}) == 1 else {})


def fill(
    table: PartedTable,
    encoder: Encoder,
    title: str,
    columns: Callable[[Outputs], dict[str, pa.Array]],
    prefix: str = "Metadata_",
) -> None:
    """With the rows that it lacks. The user's own columns get the `prefix`."""
    rows, done = encoder.source.table(), table.rows_done()
    count = encoder.rows_at_a_time(encoder.config.features.blocks, encoder.config.features.channels == "concat")
    distributed.barrier()  # all have looked before any writes
    if done:
        say(f"Resuming after row {done:,}.")
    with progress(f"{title} {encoder.source.name}", len(rows), done) as advance:
        for start in range(done, len(rows), count):
            computed = columns(encoder.run(rows.slice(start, count), advance))
            if distributed.rank() == 0:
                about = metadata_columns(rows, computed, prefix).items()
                table.add(pa.table({name: column.slice(start, count) for name, column in about} | computed))
    if distributed.rank() == 0:
        table.finish(shards_note(Path(encoder.source.address), table.out))
