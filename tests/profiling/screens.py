"""Simulated screens."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SCORED = {"by": "plate,well", "control": "treatment=DMSO", "match": "treatment"}


def screen(path, plates=4, controls=16, hits=3, duds=9, repeats=1, fields=1, cells=1, width=60, effect=1.0, seed=0):
    """Each plate has every treatment `repeats` times, in wells of its own choosing.

    Plates shift and scale each feature. Wells differ by white noise and along three strong directions, and a hit
    moves its wells by `effect` times that white noise. Duds do nothing.
    """
    rng = np.random.default_rng(seed)
    effects = {f"hit{n}": rng.normal(0, effect, width) for n in range(hits)}
    names = ["DMSO"] * controls + [*effects, *(f"dud{n}" for n in range(duds))] * repeats
    nuisance, rows, values = rng.normal(0, 0.5, (3, width)), [], []
    for plate in range(plates):
        shift, scale = rng.normal(0, 5, width), rng.lognormal(0, 0.3, width)
        for place, name in enumerate(rng.permutation(names)):
            centre = rng.normal(size=width) + rng.normal(size=3) @ nuisance + effects.get(name, 0)
            values.append(shift + scale * (centre + rng.normal(0, 0.3, (fields * cells, width))))
            well = f"{chr(65 + place // 12)}{place % 12 + 1:02d}"
            rows += [(f"P{plate}", well, str(n // cells + 1), name) for n in range(fields * cells)]
    columns = dict(zip(("plate", "well", "site", "treatment"), zip(*rows, strict=True), strict=True))
    return write_table(path, np.concatenate(values), id=[f"cell{n}" for n in range(len(rows))], **columns)


def write_table(path, features, **metadata):
    columns = {f"Metadata_{name}": pa.array(cells) for name, cells in metadata.items()}
    pq.write_table(pa.table(columns | {f"f{n}": f for n, f in enumerate(np.asarray(features, "f4").T)}), path)
    return path


def features_of(frame):
    return [name for name in frame if not name.startswith("Metadata_")]
