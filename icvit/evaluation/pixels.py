"""Predicted maps against label rasters."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from scipy import sparse
from torch import Tensor

from icvit import distributed
from icvit.console import progress
from icvit.data.images import Inputs
from icvit.errors import require
from icvit.evaluation.comparison import JACKKNIFE, summed_jackknife
from icvit.inference.encoders.base import Encoder
from icvit.inference.maps import label_strips, packed_scenes, pixels_in, whole_maps
from icvit.targets.rasters import Raster, class_terms, pixel_scores
from icvit.targets.train_windows import label_rasters


def count_pixels(
    model: Encoder,
    rows: pa.Table,
    names: Sequence[str],
    quiet: bool = False,
    logits: Callable[[Inputs], Tensor] | None = None,
) -> sparse.csr_array:
    """`Raster.count` for each of the rows, on every process. The maps are those of `icvit predict`."""
    places = np.arange(distributed.rank(), len(rows), distributed.world_size())
    mine, entries = rows.take(places), [np.zeros((0, 3), np.int64)]
    maps = whole_maps(label_strips(model, packed_scenes(model, mine), pixels_in(mine), logits=logits))
    with progress(None if quiet else f"Mapping {model.source.name}", len(mine)) as advance:
        for place, labels, predicted in zip(places, label_rasters(model.source, mine, names), maps, strict=True):
            counts = Raster().count(predicted, labels, len(names))
            entries.append(np.column_stack([np.full(counts.nnz, place), counts.indices, counts.data]))
            advance()
    row, pair, count = (
        distributed.concatenate(torch.from_numpy(np.concatenate(entries)).to(model.device)).cpu().numpy().T
    )
    require(len(count), f"The labelled pixels of {model.source.name} all lack data in these channels. Choose others.")
    return sparse.csr_array((count, (row, pair)), shape=(len(rows), len(names) ** 2))


def describe_counts(counts: sparse.csr_array, names: Sequence[str], rows: pa.Table, seed: int) -> dict[str, Any]:
    jackknife = summed_jackknife(Raster.measure, class_terms(counts), pixel_scores, rows)
    return Raster().details_of_counts(counts, names, rows["group"], seed) | {JACKKNIFE: jackknife}
