"""The usual recipe, a plate at a time: a million cells at once would take some 40 GB."""

import sys

import pandas as pd
import pycytominer

cells, out = sys.argv[1:]
plates = []
for plate in pd.read_parquet(cells, columns=["Metadata_plate"])["Metadata_plate"].unique():
    frame = pd.read_parquet(cells, filters=[("Metadata_plate", "==", plate)])
    names = [name for name in frame if not name.startswith("Metadata_")]
    wells = pycytominer.aggregate(frame, ["Metadata_plate", "Metadata_well", "Metadata_treatment"], names)
    del frame
    plates.append(pycytominer.normalize(wells, names, samples="Metadata_treatment == 'DMSO'", method="mad_robustize"))
pd.concat(plates).to_parquet(out)
