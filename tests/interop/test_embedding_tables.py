import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pycytominer
import pytest
import support
from support import pack_arrays

import icvit
from icvit.evaluation.encoder import Encoder


def test_pycytominer_aggregates_and_normalises_a_table(pretrained, tmp_path):
    images = np.random.default_rng(0).integers(0, 200, (12, 2, 16, 16)).astype(np.uint16)
    wells = ["A01", "A02", "007"] * 4
    plate = pack_arrays(tmp_path / "plate", images, ["dna", "er"], Metadata_Plate=["p1"] * 12, Well=wells)
    cells = pycytominer.cyto_utils.load_profiles(
        icvit.embed(weights=pretrained, data=plate.address, out=tmp_path / "e.parquet")
    )
    metadata = pycytominer.cyto_utils.infer_cp_features(cells, metadata=True)
    features = [name for name in cells if name not in metadata]
    assert features == [f"{channel}_{n}" for channel in ("dna", "er") for n in range(48)]
    profiles = pycytominer.aggregate(cells, strata=["Metadata_Plate", "Metadata_Well"], features=features)
    assert profiles["Metadata_Well"].tolist() == ["007", "A01", "A02"]
    np.testing.assert_allclose(profiles[features].iloc[1], np.median(cells[features][::3], axis=0), atol=1e-6)
    np.testing.assert_allclose(pycytominer.normalize(profiles, features=features)[features].mean(), 0, atol=1e-3)


def test_predictions_do_not_replace_a_users_column(dcvit, raw, tmp_path):
    plate = pack_arrays(tmp_path / "plate", raw, ["dna", "actin", "er"], prediction=["x", "y", "z"])
    table = pd.read_parquet(icvit.embed(weights=dcvit, data=plate.address, out=tmp_path / "e.parquet"))
    assert table["Metadata_prediction_"].tolist() == ["x", "y", "z"]
    assert set(table["Metadata_prediction"]) <= {"flat", "striped"}


@pytest.fixture
def embedded_rows(monkeypatch):
    """The sizes of the parts that get computed. The third is interrupted."""
    sizes, run = [], Encoder.run

    def counted(self, rows, *arguments):
        sizes.append(len(rows))
        if len(sizes) == 3:
            raise KeyboardInterrupt
        return run(self, rows, *arguments)

    monkeypatch.setattr("icvit.evaluation.encoder.MAX_ROWS", 12)
    monkeypatch.setattr(Encoder, "run", counted)
    return sizes


def test_an_interrupted_job_resumes_and_a_finished_one_does_nothing(pretrained, data, embedded_rows, tmp_path):
    arguments = {"weights": pretrained, "data": data[0], "out": tmp_path / "e[1].parquet"}
    with pytest.raises(KeyboardInterrupt):
        icvit.embed(**arguments)
    assert not arguments["out"].exists()
    resumed = pq.read_table(icvit.embed("workers=0", **arguments))
    icvit.embed(**arguments)
    assert embedded_rows == [12, 12, 12, 12, 4] and list(tmp_path.iterdir()) == [arguments["out"]]
    assert resumed == pq.read_table(icvit.embed(**arguments | {"out": tmp_path / "unbroken.parquet"}))


def test_parts_made_with_other_settings_are_not_used(pretrained, data, embedded_rows, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        icvit.embed(weights=pretrained, data=data[0], out=tmp_path / "e.parquet")
    out = icvit.embed("stats=per-image", weights=pretrained, data=data[0], out=tmp_path / "e.parquet")
    assert embedded_rows[3:] == [12, 12, 12, 4] and list(tmp_path.iterdir()) == [out]


def test_two_processes_write_the_table_of_one(pretrained, data, tmp_path):
    words = ["embed", "precision=fp32", "--weights", pretrained, "--data", data[0], "--out", tmp_path / "two.parquet"]
    support.icvit(*words, processes=2)
    one = icvit.embed("precision=fp32", weights=pretrained, data=data[0], out=tmp_path / "one.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(words[-1]), pd.read_parquet(one), atol=1e-5, rtol=0)
