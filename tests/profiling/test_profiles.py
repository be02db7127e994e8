import csv
import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pycytominer
import pytest
from click.testing import CliRunner
from screens import SCORED, features_of, screen, write_table
from sklearn.covariance import OAS

import icvit
from icvit.cli import program
from icvit.errors import UserError
from icvit.inference import feature_tables as tables
from icvit.profiling.normalisation import fit_whitening

STRATA = ["Metadata_plate", "Metadata_well"]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "wells.parquet"


@pytest.fixture
def cells(tmp_path):
    return screen(tmp_path / "cells.parquet", plates=2, fields=2, cells=3, width=12)


def rewrite(path, change):
    change(pd.read_parquet(path)).to_parquet(path)


@pytest.mark.parametrize("statistic", ["median", "mean"])
def test_aggregation_is_pycytominers_for_shuffled_uneven_wells_with_gaps(cells, out, statistic, monkeypatch):
    frame = pd.read_parquet(cells).sample(frac=0.7, random_state=0).assign(count=lambda frame: np.arange(len(frame)))
    frame.loc[frame.index[::4], "f3"] = np.nan
    frame.to_parquet(cells, row_group_size=50)
    monkeypatch.setattr(tables, "VALUES_AT_A_TIME", 5 * len(frame))
    icvit.profile(cells, by="Plate, Metadata_well", out=out, aggregate=statistic)
    ours, names = pd.read_parquet(out), features_of(frame)
    theirs = pycytominer.aggregate(
        frame, STRATA, names, operation=statistic, compute_object_count=True, object_feature="Metadata_id"
    )
    pd.testing.assert_frame_equal(ours[theirs.columns], theirs, rtol=0, atol=1e-9)
    assert "Metadata_treatment" in ours and "Metadata_site" not in ours and features_of(ours) == names


@pytest.mark.parametrize(
    ("match", "fitted"), [(None, "Metadata_treatment == 'DMSO'"), ("treatment", "Metadata_role == 'fit'")]
)
def test_normalisation_is_pycytominers(cells, out, match, fitted):
    icvit.profile(cells, **SCORED | {"match": match}, whiten=False, out=out)
    ours = pd.read_parquet(out)
    names = features_of(ours)
    wells = pycytominer.aggregate(pd.read_parquet(cells), STRATA, names).merge(ours.drop(columns=names))
    plates = wells.groupby("Metadata_plate")
    theirs = pd.concat(
        pycytominer.normalize(plate, names, samples=fitted, method="mad_robustize") for _, plate in plates
    )
    np.testing.assert_allclose(ours[names], theirs[names], rtol=0, atol=1e-9)
    assert len(pycytominer.consensus(str(out), ["Metadata_treatment"], features=names)) == 13


@pytest.mark.parametrize(("count", "width"), [(40, 7), (9, 30)])
def test_whitening_is_the_inverse_root_of_scikit_learns_shrunk_covariance(count, width):
    rng = np.random.default_rng(0)
    controls = rng.normal(size=(count, width)) + 2 * rng.normal(size=(count, 1)) * rng.normal(size=width)
    whiten, shrinkage = fit_whitening(controls + 9, np.zeros(count, int))
    contrasts = np.linalg.svd(np.eye(count) - 1 / count)[0][:, :-1].T @ controls
    oracle = OAS(assume_centered=True).fit(contrasts)
    assert 0 < shrinkage < 1 and shrinkage == pytest.approx(oracle.shrinkage_)
    matrix, covariance = whiten(np.eye(width)), oracle.covariance_ * width / np.trace(oracle.covariance_)
    np.testing.assert_allclose(matrix @ covariance @ matrix, np.eye(width), atol=1e-9)


def test_whitening_helps_with_many_controls_and_does_no_harm_with_few(tmp_path):
    def gain(**layout):
        scores = []
        for seed in range(3):
            cells = screen(tmp_path / "cells.parquet", hits=10, duds=0, effect=0.6, seed=seed, **layout)
            options = SCORED | {"out": tmp_path / "wells.parquet"}
            scores.append([icvit.profile(cells, **options, whiten=whiten)["map"] for whiten in (False, True)])
        return np.diff(scores).mean()

    assert gain(plates=3, controls=32) > 0.05
    assert gain(plates=1, controls=8, repeats=3, width=400) > -0.01


def test_features_without_spread_are_dropped_and_named(cells, out):
    flat_on_one = lambda frame: frame["f1"].where(frame["Metadata_plate"] == "P0", np.float32(0.1))  # noqa: E731
    rewrite(cells, lambda frame: frame.assign(f0=0.0, f1=flat_on_one, f2=np.inf))
    result = icvit.profile(cells, **SCORED, out=out)
    assert result["dropped_features"] == ["f0", "f1", "f2"] and "f0, f1, f2" in result["notes"][0]
    profiles = pd.read_parquet(out)
    assert len(features_of(profiles)) == 9 and profiles[features_of(profiles)].abs().max().max() < 100


@pytest.mark.parametrize("hits", [1, 9])
def test_two_controls_centre_their_plate_and_give_moderate_values(tmp_path, out, hits):
    cells = screen(tmp_path / "cells.parquet", plates=6, controls=2, hits=hits, duds=0, width=500)
    icvit.profile(cells, **SCORED, out=out)
    profiles = pd.read_parquet(out)
    values = profiles[features_of(profiles)]
    centres = values[profiles["Metadata_treatment"] == "DMSO"].groupby(profiles["Metadata_plate"]).mean()
    assert centres.abs().max().max() < 1e-9 and 1 < values.abs().quantile(0.95).median() < 10


def test_wells_are_one_in_any_spelling_and_other_names_stay_text(tmp_path, out):
    plates, wells = ["007", "007", "007", "007", "007", "7"], ["A10", "A1", "a01", "A01 ", "A2", "A1"]
    cells = write_table(
        tmp_path / "c.parquet", [[5], [1], [2], [30], [4], [6]], plate=plates, well=wells, id=[*"abcdef"]
    )
    icvit.profile(cells, by=["plate", "well"], out=out)
    rows = pd.read_parquet(out)[[*STRATA, "Metadata_Object_Count", "Metadata_typical_id", "f0"]].to_numpy().tolist()
    assert rows == [
        ["007", "A1", 3, "c", 2],
        ["007", "A2", 1, "e", 4],
        ["007", "A10", 1, "a", 5],
        ["7", "A1", 1, "f", 6],
    ]


def test_controls_that_centred_their_plate_are_marked_as_fitted(tmp_path, out):
    """Scored against by copairs, they would make noise significant."""
    cells = screen(tmp_path / "cells.parquet", plates=3, controls=1, fields=9, hits=0, duds=3)
    result = icvit.profile(cells, **SCORED | {"by": "plate,well,site"}, out=out)
    assert set(pd.read_parquet(out).query("Metadata_treatment == 'DMSO'")["Metadata_role"]) == {"fit"}
    assert "On 3 plates the controls are fields of one well" in " ".join(result["notes"])


def test_cellprofilers_numbering_and_timings_are_no_features(cells, out, tmp_path):
    """They follow the order of the wells, so neighbours would look alike."""
    names = ["ImageNumber", "Group_Index", "Cells_Number_Object_Number", "Cells_Parent_Nuclei", "ExecutionTime_01Load"]
    frame = pd.read_parquet(cells)
    frame.assign(**dict.fromkeys(names, np.arange(len(frame)) + 0.5)).to_csv(table := tmp_path / "Cells.csv")
    assert icvit.profile(table, **SCORED, out=out)["features"] == 12


@pytest.mark.parametrize("column", ["Image_Metadata_Plate", "plate"])
def test_a_numbered_plate_is_a_plate_and_bytes_are_passed_over(cells, out, column):
    expected, frame = icvit.profile(cells, **SCORED, out=out), pd.read_parquet(cells)
    numbers = frame.pop("Metadata_plate").str[1:].astype(int)
    frame.assign(**{column: numbers}, Metadata_thumbnail=b"\xff").to_parquet(cells)
    assert icvit.profile(cells, **SCORED | {"by": f"{column},well"}, out=out) == expected


def test_one_failed_well_does_not_take_most_features_away(cells, out):
    frame = pd.read_parquet(cells)
    frame.loc[:5, features_of(frame)[1:]] = np.nan
    frame.to_parquet(cells)
    with pytest.raises(UserError, match=r"missing in every cell of P0/A01\. Remove"):
        icvit.profile(cells, **SCORED, out=out)
    with pytest.raises(UserError, match="takes the paths of tables"):
        icvit.profile(frame, **SCORED, out=out)


def test_a_table_for_each_plate_gives_what_one_table_does(cells, out, tmp_path):
    whole, frame = icvit.profile(cells, **SCORED, out=tmp_path / "whole.parquet"), pd.read_parquet(cells)
    first, second = (frame[frame["Metadata_plate"] == plate] for plate in ("P0", "P1"))
    first.assign(Metadata_note="x").to_parquet(a := tmp_path / "a.parquet")
    second[second.columns[::-1]].astype({"f0": float, "Metadata_site": int}).to_parquet(b := tmp_path / "b.parquet")
    words = ["profile", str(a), str(b), f"--out={out}", "--json", *(f"--{key}={text}" for key, text in SCORED.items())]
    assert json.loads(CliRunner().invoke(program, words).stdout) == whole
    ours, theirs = pd.read_parquet(out), pd.read_parquet(tmp_path / "whole.parquet")
    pd.testing.assert_frame_equal(ours[features_of(ours)], theirs[features_of(theirs)])
    assert ours["Metadata_table"].tolist() == ["a"] * 28 + ["b"] * 28
    with pytest.raises(UserError, match="named twice"):
        icvit.profile([a, a], **SCORED, out=out)
    second.assign(f3=None).to_parquet(b)
    assert icvit.profile([a, b], **SCORED, out=out)["dropped_features"] == ["f3"]
    assert '"image/webp">' not in icvit.report(out, out=tmp_path / "page.html").read_text()
    second.drop(columns="f3").to_parquet(b)
    with pytest.raises(UserError, match=r"b\.parquet lacks the features f3"):
        icvit.profile([a, b], **SCORED, out=out)


def test_tables_of_different_weights_are_not_mixed(cells, out, tmp_path):
    for name in "ab":
        record = json.dumps({"weights": {"fingerprint": name}, "data": {"channels": []}, "settings": {}})
        pq.write_table(pq.read_table(cells).replace_schema_metadata({"icvit": record}), tmp_path / f"{name}.parquet")
    with pytest.raises(UserError, match="embedded with different weights,"):
        icvit.profile([tmp_path / "a.parquet", tmp_path / "b.parquet"], **SCORED, out=out)


def test_plates_of_one_name_in_two_batches_are_not_taken_for_one(cells, out, tmp_path):
    apart = icvit.profile(cells, **SCORED, out=out)
    rewrite(cells, lambda frame: frame.assign(Metadata_Batch=frame["Metadata_plate"], Metadata_plate="1"))
    with pytest.raises(UserError, match=r"1/A01 has the Batch 'P0' and also 'P1'.* --plate Batch,plate"):
        icvit.profile(cells, **SCORED | {"by": "batch,plate,well"}, out=out)
    assert icvit.profile(cells, **SCORED | {"by": "batch,plate,well"}, plate="Batch,plate", out=out) == apart
    tables = [screen(tmp_path / f"{name}.parquet", plates=1) for name in ("monday", "friday")]
    with pytest.raises(UserError, match="has the table 'monday' and also 'friday'"):
        icvit.profile(tables, by="plate,well", out=tmp_path / "days.parquet")


def test_a_table_without_prefixes_keeps_its_numbers_out_of_the_features(cells, out):
    rewrite(cells, lambda frame: frame.rename(columns=tables.plain_name).astype({"site": int}).assign(dose=0.5))
    assert icvit.profile(cells, **SCORED | {"match": "treatment,dose"}, out=out)["features"] == 12
    assert {"Metadata_dose", "Metadata_plate"} < set(pd.read_parquet(out))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "plate,wel"}, "no column 'wel'. Did you mean well?"),
        ({"by": "well", "match": None, "control": None}, "mix the cells of several plates. Add plate"),
        ({"match": "site"}, "the cells of one profile differ in 'site'"),
        ({"control": "DMSO"}, "give a column and its value"),
        ({"control": "treatment=DMS0"}, "Did you mean DMSO?"),
        ({"control": "treatment=hit0"}, "each plate needs 2 control profiles, but P0 has 1, P1 has 1"),
        ({"match": "plate,well"}, "no treatment has two wells"),
        ({"match": None, "ranking": "r.csv"}, "--ranking needs --match"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(cells, out, options, message):
    with pytest.raises(UserError, match=message):
        icvit.profile(cells, **SCORED | options, out=out)
    assert not out.exists()


def test_profiles_can_be_merged_again_but_not_normalised_twice(cells, out, tmp_path):
    icvit.profile(cells, **SCORED, out=out)
    icvit.profile(out, by="treatment", out=(merged := tmp_path / "merged.parquet"))
    assert pd.read_parquet(merged)["Metadata_Object_Count"].tolist() == [32] + [2] * 12
    with pytest.raises(UserError, match="fitted on its controls already"):
        icvit.profile(out, **SCORED, out=tmp_path / "twice.parquet")


def test_only_earlier_profiles_of_the_same_table_are_replaced(cells, out, tmp_path):
    other, notes = screen(tmp_path / "other.parquet"), tmp_path / "notes.csv"
    notes.write_text("mine")
    for by in ("plate,well", "plate,well,site"):
        icvit.profile(cells, by=by, out=out)
    for source, options, message in [
        (other, {"out": out}, "profiles of another table"),
        (cells, {"out": other, "overwrite": True}, "not this command's to replace"),
        (out, {"out": out, "overwrite": True}, "not this command's to replace"),
        (cells, {"out": out, "ranking": notes, "overwrite": True}, "icvit did not write it"),
    ]:
        with pytest.raises(UserError, match=message):
            icvit.profile(source, **SCORED, **options)
    assert len(pd.read_parquet(out)) == 112 and notes.read_text() == "mine"


def test_the_command_prints_a_ranking_and_writes_it_as_text(tmp_path, out):
    cells = screen(tmp_path / "cells.parquet", hits=1, effect=2)
    rewrite(cells, lambda frame: frame.replace({"hit0": "=1+1 [red]", "dud0": "007"}))
    words = ["profile", str(cells), f"--out={out}", *(f"--{key}={value}" for key, value in SCORED.items())]
    printed = CliRunner().invoke(program, [*words, f"--ranking={tmp_path / 'r.csv'}"], env={"COLUMNS": "120"}).stdout
    assert printed.index("=1+1") < printed.index("007") and "1 of 10 significant" in printed
    result = json.loads(CliRunner().invoke(program, [*words, "--json"]).stdout)
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    assert rows[0]["treatment"] == "'=1+1 [red]" and len(rows) == 10
    assert np.mean([float(row["map"]) for row in rows]) == pytest.approx(result["map"])
