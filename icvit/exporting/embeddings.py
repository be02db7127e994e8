"""The columns of an embedding table."""

from collections.abc import Container

import pyarrow as pa
import pyarrow.compute as pc

from icvit.data.shards import PLACEMENT_SCHEMA, USER_COLUMN_PREFIX
from icvit.errors import require
from icvit.inference.encoders.base import Encoder, Outputs
from icvit.inference.frozen_model import FrozenModel


def metadata_columns(
    rows: pa.Table, taken: Container[str] = (), prefix: str = "Metadata_"
) -> dict[str, pa.ChunkedArray]:
    """Named as pycytominer expects. A column of the user's gets a `_` where its name is ours too."""
    columns = {prefix + name: rows[name] for name in ("id", "label", "split", "group")}
    for name in rows.column_names:
        if name.startswith(USER_COLUMN_PREFIX):
            title = prefix + name.removeprefix(USER_COLUMN_PREFIX).removeprefix(prefix)
            while title in columns or title in taken:
                title += "_"
            columns[title] = rows[name]
    for name, column in _placement_columns(rows).items():
        columns.setdefault(prefix + name, column)
    return {name: column for name, column in columns.items() if column.null_count < len(column)}


def _placement_columns(rows: pa.Table) -> dict[str, pa.ChunkedArray]:
    """A sample's centre stands for its transform, so that a GIS opens the table as points."""
    columns = {name: rows[name] for name in PLACEMENT_SCHEMA.names if name in rows.column_names}
    if (transform := columns.pop("transform", None)) is not None:
        for name, first in (("map_x", 0), ("map_y", 3)):
            across, down, corner = (pc.list_element(transform, first + number) for number in range(3))
            diagonal = pc.add(pc.multiply(across, rows["width"]), pc.multiply(down, rows["height"]))
            columns[name] = pc.add(corner, pc.divide(diagonal, 2))
    return columns


def output_columns(encoder: Encoder, outputs: Outputs) -> dict[str, pa.Array]:
    return _prediction_columns(encoder, outputs) | _feature_columns(encoder, outputs)


def _prediction_columns(encoder: Encoder, outputs: Outputs) -> dict[str, pa.Array]:
    """They are metadata to pycytominer, which would else take them for features."""
    if "logits" not in outputs or not isinstance(encoder, FrozenModel):
        return {}
    predicted = encoder.predicted_columns(outputs["logits"])
    columns = {f"Metadata_{name}": pa.array(values) for name, values in predicted.items()}
    if (weights := outputs.get("channel_weights")) is not None:
        columns |= {
            f"Metadata_weight_{name}": pa.array(weights[:, n].numpy()) for n, name in enumerate(encoder.channels)
        }
    return columns


def _feature_columns(encoder: Encoder, outputs: Outputs) -> dict[str, pa.Array]:
    features = outputs["features"].flatten(1)
    require(features.isfinite().all(), f"The features of {encoder.source.name} are not all finite. Try precision=fp32.")
    width = outputs["features"].shape[2]
    groups = encoder.channels if features.shape[1] == width * len(encoder.channels) else ["feature"]
    names = [f"{group}_{index}" for group in groups for index in encoder.feature_names or range(width)]
    return dict(zip(names, map(pa.array, features.T.contiguous().numpy()), strict=True))
