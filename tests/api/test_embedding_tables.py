import re
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pycytominer
import pytest
import support
from support import pack_arrays

import icvit
from icvit.errors import UserError
from icvit.inference.encoders.base import Encoder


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

    monkeypatch.setattr("icvit.inference.encoders.base.MAX_ROWS", 12)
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


@pytest.mark.slow
def test_two_processes_write_the_table_of_one(pretrained, data, tmp_path):
    words = ["embed", "precision=fp32", "--weights", pretrained, "--data", data[0], "--out", tmp_path / "two.parquet"]
    support.icvit(*words, processes=2)
    one = icvit.embed("precision=fp32", weights=pretrained, data=data[0], out=tmp_path / "one.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(words[-1]), pd.read_parquet(one), atol=1e-5, rtol=0)


def test_a_table_is_replaced_only_on_request_and_the_same_job_is_known_wherever_its_weights_lie(
    pretrained, data, tmp_path
):
    out = icvit.embed(weights=pretrained, data=data[0], out=tmp_path / "e.parquet")
    first = out.read_bytes()
    for settings, other, cause in (([], data[1], "data: "), (["input.size=8"], data[0], "input.size: 16 -> 8")):
        with pytest.raises(UserError, match=f"(?s)--overwrite.*{cause}"):
            icvit.embed(*settings, weights=pretrained, data=other, out=out)
    icvit.embed(weights=icvit.export(pretrained, out=tmp_path / "export"), data=data[0], out=out)
    assert out.read_bytes() == first
    assert len(pq.read_table(icvit.embed(weights=pretrained, data=data[1], out=out, overwrite=True))) == 20


def test_the_parts_of_another_sets_job_are_kept(pretrained, data, embedded_rows, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        icvit.embed(weights=pretrained, data=data[0], out=tmp_path / "e.parquet")
    icvit.embed(weights=pretrained, data=data[1], out=tmp_path / "e.parquet")
    icvit.embed(weights=pretrained, data=data[0], out=tmp_path / "e.parquet", overwrite=True)
    assert embedded_rows[3:] == [12, 8, 12, 4]


@pytest.mark.parametrize("size", [8, 16])
@pytest.mark.parametrize("part", [2, 4])
def test_of_two_jobs_at_once_the_first_to_finish_leaves_its_whole_table(
    size, part, pretrained, data, tmp_path, monkeypatch
):
    arguments, run, calls = {"weights": pretrained, "data": data[0], "out": tmp_path / "e.parquet"}, Encoder.run, []

    def overtaken(*given):
        calls.append(None)
        if len(calls) == part:
            icvit.embed(f"input.size={size}", **arguments)
        return run(*given)

    expected = pq.read_table(icvit.embed(f"input.size={size}", **arguments | {"out": tmp_path / "alone.parquet"}))
    monkeypatch.setattr("icvit.inference.encoders.base.MAX_ROWS", 12)
    monkeypatch.setattr(Encoder, "run", overtaken)
    with nullcontext() if size == 16 else pytest.raises(UserError, match="holds other features"):
        icvit.embed("input.size=16", **arguments)
    pd.testing.assert_frame_equal(pd.read_parquet(arguments["out"]), expected.to_pandas(), atol=0.05)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("names", [("plate", "well"), ("Metadata_Plate", "Metadata_Well"), ("Metadata_plate", "WELL")])
def test_the_documented_recipe_runs_however_plate_and_well_are_spelled(names, pretrained, raw, tmp_path, monkeypatch):
    columns = dict(zip(names, (["p1"] * 3, ["A01", "A02", "A01"]), strict=True))
    plate = pack_arrays(tmp_path / "plate", raw, ["dna", "actin", "er"], **columns)
    recipe = re.findall(r"```python\n(.*?)```", (support.ROOT / "docs" / "api.md").read_text(), re.DOTALL)[-1]
    variables = {"table": icvit.embed(weights=pretrained, data=plate.address, out=tmp_path / "e.parquet")}
    monkeypatch.chdir(tmp_path)
    exec(recipe, variables := variables | {"icvit": icvit})
    assert len(variables["wells"]) == 2
