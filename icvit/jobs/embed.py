"""`icvit embed`: a Parquet table with a row of features for every image."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from icvit import __version__, distributed, hardware
from icvit import config as configs
from icvit.console import progress, say
from icvit.data.labels import SEPARATOR
from icvit.data.shards import USER_COLUMN_PREFIX
from icvit.errors import require
from icvit.evaluation.config import EmbedConfig
from icvit.evaluation.encoder import Encoder, Outputs
from icvit.files import atomic
from icvit.jobs.encoders import open_encoder
from icvit.jobs.sources import open_sources
from icvit.weights.store import load_weights

ROWS_AT_A_TIME = 8192


def embed(
    *settings: str, weights: str | Path, data: str | Path, out: str | Path, channels: Sequence[str] | None = None
) -> Path:
    """Write the features of every row of `data`, in the order of its listing."""
    config, out = configs.load(EmbedConfig, settings), Path(out).expanduser()
    require(out.suffix == ".parquet", f"--out {out} must end in .parquet.")
    require(not out.exists() or _is_embedding(out), f"{out} exists and icvit did not write it. Choose another --out.")
    device = hardware.pick_device()
    with distributed.process_group(device):
        loaded, (source, *others) = load_weights(weights), open_sources([str(data)])
        require(not others, f"{data} holds several sources, whose channels may differ. Embed them one at a time.")
        encoder, scaling = open_encoder(loaded, source, channels, config, device, self_contained=False)
        record = {
            "icvit_version": __version__,
            "weights": {"address": loaded.address, "fingerprint": loaded.fingerprint},
            "data": {"name": source.name, "fingerprint": source.fingerprint, "channels": encoder.channels},
            "stats": {"origin": scaling, "channels": [asdict(channel) for channel in encoder.statistics or []]},
            "settings": asdict(config),
        }
        tables = _tables(encoder)
        if distributed.rank() == 0:
            _write(tables, out, json.dumps(record))
        for _ in tables:  # the other processes compute their share
            pass
    say(f"Wrote {source.count():,} rows to {out}")
    return out


def _is_embedding(path: Path) -> bool:
    try:
        return b"icvit" in (pq.read_schema(path).metadata or {})
    except pa.ArrowException:
        return False


def _write(tables: Iterator[pa.Table], out: Path, record: str) -> None:
    first = next(tables)
    schema = first.schema.with_metadata({"icvit": record})
    with atomic(out) as partial, pq.ParquetWriter(partial, schema, use_dictionary=False) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _tables(encoder: Encoder) -> Iterator[pa.Table]:
    rows = encoder.source.table()
    metadata = _metadata_columns(rows)
    with progress(f"Embedding {encoder.source.name}", len(rows)) as advance:
        for start in range(0, len(rows), ROWS_AT_A_TIME):
            outputs = encoder.run(rows.slice(start, ROWS_AT_A_TIME), advance)
            about = {name: column.slice(start, ROWS_AT_A_TIME) for name, column in metadata.items()}
            yield pa.table(about | _prediction_columns(encoder, outputs) | _feature_columns(encoder, outputs))


def _metadata_columns(rows: pa.Table) -> dict[str, pa.ChunkedArray]:
    """Named as pycytominer expects."""
    columns = {f"Metadata_{name}": rows[name] for name in ("id", "label", "split", "group")}
    for name in rows.column_names:
        if name.startswith(USER_COLUMN_PREFIX):
            title = "Metadata_" + name.removeprefix(USER_COLUMN_PREFIX).removeprefix("Metadata_")
            while title in columns:
                title += "_"
            columns[title] = rows[name]
    return {name: column for name, column in columns.items() if column.null_count < len(column)}


def _prediction_columns(encoder: Encoder, outputs: Outputs) -> dict[str, pa.Array]:
    """They are metadata to pycytominer, which would else take them for features."""
    if "logits" not in outputs:
        return {}
    logits, classes = outputs["logits"], np.array(encoder.classes)
    chances = logits.sigmoid() if encoder.multi_label else logits.softmax(dim=1)
    chosen = logits > 0 if encoder.multi_label else logits.argmax(dim=1, keepdim=True)
    columns = {"Metadata_prediction": pa.array([SEPARATOR.join(classes[row]) for row in chosen.numpy()])}
    columns |= {f"Metadata_probability_{name}": pa.array(chances[:, n].numpy()) for n, name in enumerate(classes)}
    if (weights := outputs.get("channel_weights")) is not None:
        columns |= {
            f"Metadata_weight_{name}": pa.array(weights[:, n].numpy()) for n, name in enumerate(encoder.channels)
        }
    return columns


def _feature_columns(encoder: Encoder, outputs: Outputs) -> dict[str, pa.Array]:
    features = encoder.join_channels(outputs["features"])
    require(features.isfinite().all(), f"The features of {encoder.source.name} are not all finite. Try precision=fp32.")
    width = outputs["features"].shape[2]
    groups = encoder.channels if features.shape[1] == width * len(encoder.channels) else ["feature"]
    names = [f"{group}_{index}" for group in groups for index in range(width)]
    return dict(zip(names, map(pa.array, features.T.contiguous().numpy()), strict=True))
