"""`icvit eval --features`."""

import gzip

import numpy as np
import pandas as pd
import pytest
from support import pack_arrays

import icvit
from icvit.inference.config import EmbedConfig
from icvit.inference.feature_tables import FeatureTable
from icvit.inference.table_features import TableFeatures

ROWS, CLASSES = 600, 4
LABELS = np.random.default_rng(0).integers(CLASSES, size=ROWS)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    images = np.arange(ROWS * 4, dtype=np.uint16).reshape(ROWS, 1, 2, 2)
    columns = {"split": np.repeat(["train", "val", "test"], [300, 100, 200]), "site": np.arange(ROWS) % 2}
    folder = tmp_path_factory.mktemp("tables") / "cells"
    return pack_arrays(folder, images, label=[f"class{n}" for n in LABELS], **columns).address


def frame(features):
    """Shuffled, with its old index."""
    table = pd.DataFrame(features).add_prefix("f").assign(Metadata_id=[f"{row}.npy" for row in range(ROWS)])
    return table.sample(frac=1, random_state=1)


def accuracy(source, table, protocol="knn"):
    return icvit.evaluate(protocol, features=table, data=source)[0]["accuracy"]


@pytest.mark.parametrize("protocol", ["knn", "linear"])
def test_one_hot_scores_all_and_noise_scores_chance(protocol, source, tmp_path):
    frame(np.eye(CLASSES, dtype=int)[LABELS]).to_parquet(tmp_path / "hot.parquet")
    frame(np.random.default_rng(1).normal(size=(ROWS, 20))).assign(label=LABELS[0]).to_csv(tmp_path / "noise.csv")
    hot, noise = icvit.evaluate(protocol, features=[tmp_path / "hot.parquet", tmp_path / "noise.csv"], data=source)
    assert (hot["accuracy"], noise["feature_width"], noise["difference"]["verdict"]) == (1, 20, "worse")
    assert noise["interval"][0] < 1 / CLASSES < noise["interval"][1]


def test_a_one_hot_code_of_true_and_false_scores_all(source):
    assert accuracy(source, frame(pd.get_dummies(LABELS))) == 1


def test_columns_that_tell_a_rows_place_or_plate_are_no_features(source, capsys):
    """Tables are often sorted by class, so a row's number gives it away."""
    place = LABELS.argsort().argsort()
    telling = {"X": place + 1, "Group_Index": place // 2, "Cells_Parent_Nuclei": LABELS, "Site": np.arange(ROWS) % 2}
    table = frame(np.random.default_rng(5).integers(900, size=(ROWS, 2))).sort_index().assign(**telling)
    (result,) = icvit.evaluate("knn", features=table, data=source)
    assert result["feature_width"] == 2 and result["accuracy"] < 0.35
    assert "'Cells_Parent_Nuclei', 'Group_Index', 'Site', 'X'" in capsys.readouterr().err


def test_measurements_that_the_manifest_has_too_are_features_and_its_target_is_none(tmp_path):
    sizes, images = np.arange(40) * 1.5, np.arange(160, dtype=np.uint16).reshape(40, 1, 2, 2)
    pack_arrays(tmp_path / "plain", images, size=sizes, weight=sizes + 0.1, dose=sizes // 30 / 10)
    packed = icvit.shards(tmp_path / "plain-raw/manifest.csv", tmp_path / "cells", axes="CYX", target="weight")
    table = pd.read_csv(tmp_path / "plain-raw/manifest.csv").rename(columns={"path": "Metadata_id"})
    assert TableFeatures(FeatureTable(tmp_path, table), packed, EmbedConfig(), "cpu", []).names == ["size"]


def test_what_is_no_table_or_no_weights_is_named(source, tmp_path):
    for table in (np.eye(3), frame(LABELS).assign(note=["a", 1] * 300)):
        with pytest.raises(icvit.UserError, match="table 1 is no data frame"):
            accuracy(source, table)
    frame(LABELS).to_csv(tmp_path / "a.csv")
    for weights, remedy in ((tmp_path / "a.csv", "--features"), ("resnet18", "timm:NAME, intensity")):
        with pytest.raises(icvit.UserError, match=remedy):
            icvit.evaluate("knn", weights=weights, data=source)


def test_neither_scales_nor_offsets_nor_few_columns_sink_knn(source):
    rng = np.random.default_rng(2)
    signal = LABELS + rng.normal(0, 0.05, ROWS)
    assert accuracy(source, frame(signal)) > 0.98
    assert accuracy(source, frame(np.column_stack([1 + 1e-9 * signal, 1e200 * rng.normal(size=ROWS)]))) > 0.9


@pytest.mark.parametrize(
    "save",
    [
        lambda table: table.to_csv(sep=";", decimal=",", index=False).encode("utf-8-sig"),
        lambda table: ("Exported today\r\n\r\n" + table.to_csv(sep="\t", lineterminator="\r\n")).encode(),
        lambda table: (table[:250].to_csv(index=False) + table[250:].to_csv(index=False)).encode(),
        lambda table: table.rename(columns={"Metadata_id": "metadata_ID"}).to_csv(quoting=1).encode(),
        lambda table: (table.assign(f3=table["f3"].map("{:,}".format).str.replace(",", " ")).to_csv() + " \n").encode(),
    ],
)
def test_a_csv_as_people_save_it_scores_as_the_data_frame(save, source, tmp_path):
    table = frame(np.random.default_rng(3).normal(LABELS[:, None], 2, (ROWS, 3)).round(5))
    table["f3"] = (1e6 * (table["f0"] + table["f1"])).astype(int)
    (tmp_path / "a.csv").write_bytes(save(table))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(save(table)))
    results = icvit.evaluate("knn", features=[table, tmp_path / "a.csv", tmp_path / "a.csv.gz"], data=source)
    assert results[0]["confusion"] == results[1]["confusion"] == results[2]["confusion"]
    assert [result["feature_width"] for result in results] == [4] * 3


def test_columns_that_are_not_finite_or_no_measurements_are_named_and_left_out(source, tmp_path, capsys):
    table = frame(np.random.default_rng(4).normal(size=(ROWS, 4))).sort_index().astype({"f2": object})
    table.loc[5, "f0"], table.loc[400, "f1"], table.loc[7, "f2"] = np.nan, np.inf, "#DIV/0!"
    table.assign(label=LABELS, site=np.arange(ROWS) % 2, ObjectNumber=LABELS, note="ok").to_csv(tmp_path / "a.csv")
    (result,) = icvit.evaluate("linear", "label=site", features=tmp_path / "a.csv", data=source)
    said = capsys.readouterr().err
    assert "not finite in every row: 'f0', 'f1', 'f2'" in said and "'ObjectNumber', 'label', 'note', 'site'" in said
    assert result["feature_width"] == 1 and result["accuracy"] < 0.65


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.drop(index=[3, 590]), "lacks 2 of the 500 rows of cells: '3.npy', '590.npy'"),
        (lambda table: pd.concat([table, table.loc[[8]]]), "repeats 1 ids: '8.npy'"),
        (lambda table: table.rename(columns={"Metadata_id": "Metadata_file"}), "has no column Metadata_id"),
        (lambda table: table.assign(f0=table["f0"].where(table.index != 9)), "no finite feature for 1 rows: '9.npy'"),
        (lambda table: table.assign(f0="1,250"), "'f0' has the number 1,250"),
    ],
)
def test_a_faulty_table_is_refused_by_name(change, message, source, tmp_path):
    change(frame(LABELS * 1.0)).to_csv(tmp_path / "a.csv")
    with pytest.raises(icvit.UserError, match=message):
        accuracy(source, tmp_path / "a.csv")
