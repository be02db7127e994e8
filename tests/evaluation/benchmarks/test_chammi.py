import json
import shutil

import downloads
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from downloads import read_csv, write_csv
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import f1_score, pairwise_distances
from support import ROOT, icvit

from icvit.commands.chammi import evaluate_chammi
from icvit.commands.embed import embed
from icvit.commands.shards import shards
from icvit.errors import UserError
from icvit.evaluation.chammi import summarize
from icvit.evaluation.linear import Probes
from icvit.evaluation.nearest import NearestRows
from icvit.targets import details

ORACLE = ROOT / "tests" / "oracles" / "chammi"


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(details, "RESAMPLES", 10)


def score_features(*settings, folder=ORACLE, **options):
    (result,) = evaluate_chammi(*settings, features=folder / "features", data=[folder / "data"], **options)
    return result


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_scores_and_result_files_match_the_official_evaluator(metric, tmp_path):
    result = score_features(f"chammi.metric={metric}", out=tmp_path)
    expected = [row for row in read_csv(ORACLE / "expected.csv") if row.pop("metric") == metric]
    written = read_csv(tmp_path / f"knn_{metric}_full_results.csv")
    assert len(expected) == 9 and not result["complete"]
    for ours, theirs in zip(written, expected, strict=True):
        assert list(ours) == list(theirs) and list(ours.values())[:3] == list(theirs.values())[:3]
        scores = [
            float(ours["accuracy"]),
            float(ours["f1_score_macro"]),
            result["tasks"]["{dataset}/{task}".format(**ours)],
        ]
        assert scores == pytest.approx([float(theirs["accuracy"]), *[float(theirs["f1_score_macro"])] * 2], abs=1e-6)


def test_the_summaries_of_chamaevits_released_log():
    tasks = {"Allen": [84.19, 76.84], "HPA": [96.58, 87.87, 56.85], "CP": [97.17, 49.63, 11.25, 7.50]}
    summary = summarize({f"{name}/{downloads.TASKS[n]}": f1 for name in tasks for n, f1 in enumerate(tasks[name])})
    assert (summary["avg_wtc_hpa"], summary["cps"]) == pytest.approx((74.60, 57.33), abs=0.005)


def test_sgd_is_scikit_learns_with_a_seed():
    rows, features = read_csv(ORACLE / "data/HPA/enriched_meta.csv"), np.load(ORACLE / "features/HPA/features.npy")
    splits, labels = (np.array([row[name] for row in rows]) for name in ("train_test_split", "Label"))
    model = SGDClassifier(alpha=0.001, max_iter=100, random_state=3).fit(
        features[splits == "Train"], labels[splits == "Train"]
    )
    expected = f1_score(labels[splits == "Task_two"], model.predict(features[splits == "Task_two"]), average="macro")
    result = score_features("chammi.classifier=sgd", "seed=3")
    assert result["tasks"]["HPA/Task_two"] == pytest.approx(expected) and result["metric"] is None


def test_the_probe_is_chosen_on_train_rows_alone(monkeypatch):
    used, choose = [], Probes.choose
    monkeypatch.setattr(Probes, "choose", lambda self, rows, *rest: used.append(rows) or choose(self, rows, *rest))
    assert score_features("chammi.classifier=linear", "linear.steps=40")["tasks"]["HPA/Task_one"] > 0.8
    for name, partition in zip(downloads.CHAMMI, used, strict=True):
        rows = read_csv(ORACLE / "data" / name / "enriched_meta.csv")
        assert {rows[n]["train_test_split"] for n in (*partition.train, *partition.validation)} == {"Train"}


@pytest.mark.parametrize("screen", [True, False])
@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("spread", [1, 0.05])
def test_the_search_is_exact_even_where_bfloat16_cannot_tell_keys_apart(metric, screen, spread):
    features = 3 + torch.randn(20, 37)[torch.randint(20, (900,))] + spread * torch.randn(900, 37)
    features[5] = 0
    keys, queries = np.arange(601), np.arange(601, 900)
    distances = pairwise_distances(features[queries].double(), features[keys].double(), metric=metric)
    found = NearestRows(features, metric, screen).search(keys, queries)
    np.testing.assert_allclose(distances[queries - 601, found], distances.min(axis=1), rtol=1e-3)  # float32's ties


@pytest.mark.parametrize("count", [20, 500])
def test_among_equal_keys_the_first_wins(count):
    found = NearestRows(torch.ones(count + 5, 4), "cosine", screen=True).search(np.arange(5, count + 5), np.arange(5))
    assert found.tolist() == [5] * 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda features: features[1:], "has 666 rows and HPA has 667"),
        (lambda features: np.where(np.arange(667)[:, None] == 9, np.nan, features), "NaN.* first in row 9"),
        (lambda features: features[:, 0], "Save a 2-D array"),
        (lambda features: features.astype(object), "not a whole npy array"),
    ],
)
def test_wrong_features_are_named(tmp_path, change, message):
    path = shutil.copytree(ORACLE, tmp_path / "copy") / "features/HPA/features.npy"
    np.save(path, change(np.load(path)))
    with pytest.raises(UserError, match=f"HPA/features.npy.*{message}"):
        score_features(folder=tmp_path / "copy")


def test_a_missing_task_or_file_is_named(tmp_path):
    folder = shutil.copytree(ORACLE, tmp_path / "copy")
    (folder / "features/CP/features.npy").unlink()
    with pytest.raises(UserError, match=r"CP/features\.npy is missing"):
        score_features(folder=folder)
    table = folder / "data/CP/enriched_meta.csv"
    write_csv(table, [row for row in read_csv(table) if row["Task_three"] == "False"])
    with pytest.raises(UserError, match="CP has no rows for Task_three"):
        score_features(folder=folder)


@pytest.mark.slow
def test_two_processes_write_every_rows_features_once_and_in_order(pretrained, tmp_path):
    downloads.write_chammi(tmp_path / "CHAMMI")
    sources, out = shards(tmp_path / "CHAMMI", tmp_path / "data", format="chammi", workers=0), tmp_path / "out"
    settings = ["precision=fp32", "batch_size=5", "stats=data"]
    words = ["--weights", pretrained, "--data", tmp_path / "data", "--out", out, "--json", *settings]
    result = json.loads(icvit("eval", "chammi", *words, processes=2).stdout)
    table = pq.read_table(
        embed("chammi", *settings, weights=pretrained, data=sources[1].address, out=out / "x.parquet")
    )
    expected = np.column_stack([table[name] for name in table.column_names if not name.startswith("Metadata")])
    np.testing.assert_allclose(np.load(out / "HPA/features.npy"), expected, atol=1e-5)
    for data in ("CHAMMI", "data"):
        assert evaluate_chammi(features=out, data=[tmp_path / data])[0]["tasks"] == result["tasks"]
    with pytest.raises(UserError, match="holds other features"):
        evaluate_chammi("input.size=8", weights=[pretrained], data=[tmp_path / "data"], out=out)
