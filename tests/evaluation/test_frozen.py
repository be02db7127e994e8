import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import scale
from support import icvit, pack_arrays

from icvit.commands.evaluate import evaluate
from icvit.data.labels import hold_out
from icvit.errors import UserError
from icvit.evaluation.config import KnnConfig, LinearConfig
from icvit.evaluation.knn import knn_predict
from icvit.evaluation.linear import Probes
from icvit.targets.classes import score


def blobs(count):
    labels = torch.randint(4, (count,))
    return torch.randn(count, 9) + torch.eye(4, 9)[labels] * 1.5, labels


@pytest.mark.parametrize("k", [1, 20, 500])
def test_knn_agrees_with_scikit_learn(k):
    (train, labels), (queries, _) = blobs(200), blobs(300)
    theirs = KNeighborsClassifier(min(k, 200), metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    assert np.array_equal(knn_predict(train, labels, queries, KnnConfig(k)), theirs.fit(train, labels).predict(queries))


def test_the_probe_converges_to_scikit_learns_logistic_regression():
    train, labels = blobs(200)
    config = LinearConfig(rates=[0.1], steps=600, batch_size=200, penalty=10)
    grid = Probes(train, labels, 4, config, 0, torch.device("cpu")).fit(np.arange(200), [slice(0, 9)])
    theirs = LogisticRegression(C=1 / 10, tol=1e-8).fit(scale(train.double()), labels)
    np.testing.assert_allclose(grid.layers[0][0], theirs.coef_, atol=2e-3)


def test_scores_agree_with_scikit_learn():
    truth, predictions = torch.randint(1, 5, (99,)), torch.randint(4, (99,))
    expected = accuracy_score(truth, predictions), f1_score(truth, predictions, labels=[1, 2, 3, 4], average="macro")
    scores = score(predictions, truth)
    assert (scores["accuracy"], scores["macro_f1"]) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_held_out_rows_keep_groups_whole_and_every_class_in_training(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(40, size=600)
    labels = np.where(groups == 0, 9, rng.integers(3, size=600))  # class 9 has a single group
    held = hold_out(
        pa.table({"id": np.arange(600).astype(str), "label": labels.astype(str), "group": groups.astype(str)}), seed
    )
    assert not set(groups[held]) & set(groups[~held]) and set(labels[~held]) == set(labels)
    assert held.mean() == pytest.approx(0.2, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["knn", "linear"])
def test_eval_prints_one_json_object(pretrained, data, protocol):
    result = json.loads(icvit("eval", protocol, "--weights", pretrained, "--data", data[0], "--json").stdout)
    assert (result["accuracy"], result["macro_f1"], result["split"], result["samples"]) == (1, 1, "test", 8)


def test_the_test_split_plays_no_part_in_choosing_the_probe(pretrained, tmp_path):
    images = (
        np.random.default_rng(0).integers(255, size=(60, 1, 16, 16), dtype=np.uint8)
        | np.array([0, 192] * 30, np.uint8)[:, None, None, None]
    )
    results = []
    for name, test_labels in (("right", ["a", "b"]), ("swapped", ["b", "a"])):
        source = pack_arrays(
            tmp_path / name, images, label=["a", "b"] * 20 + test_labels * 10, split=["train"] * 40 + ["test"] * 20
        )
        results += evaluate("linear", weights=[pretrained], data=[source.address])
    assert results[0]["probe"] == results[1]["probe"]
    assert results[0]["accuracy"] == pytest.approx(1 - results[1]["accuracy"]) and results[0]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("labels", "splits", "message"),
    [
        ("acb", ["train", "train", "test"], "class 'b' of '2.npy' is absent from training"),
        (["a", "", "a"], ["train", "train", "test"], "no label, such as '1.npy'"),
        ("aab", ["train"] * 3, "no rows in the test split"),
    ],
)
def test_rows_that_cannot_be_scored_are_named(pretrained, tmp_path, labels, splits, message):
    images = np.arange(3 * 64, dtype=np.uint8).reshape(3, 1, 8, 8)
    source = pack_arrays(tmp_path / "set", images, label=labels, split=splits)
    with pytest.raises(UserError, match=message):
        evaluate("knn", weights=[pretrained], data=[source.address])
