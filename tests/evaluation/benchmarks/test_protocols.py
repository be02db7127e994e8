import json
import shutil

import downloads
import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from support import MICRO, pack_arrays

from icvit.cli import program
from icvit.commands.evaluate import evaluate
from icvit.commands.shards import shards
from icvit.commands.train import pretrain
from icvit.errors import UserError
from icvit.evaluation.config import EvalConfig
from icvit.evaluation.partitions import build_problem, few_shot
from icvit.inference import features as feature_cache
from icvit.inference.config import FeatureConfig
from icvit.inference.frozen_model import FrozenModel
from icvit.inference.opening import open_weights
from icvit.targets.classes import SingleLabel
from icvit.weights.store import load_weights


@pytest.fixture
def embedded(monkeypatch, tmp_path):
    """With an empty cache: a function that scores, and returns how many images that embedded."""
    monkeypatch.setenv("ICVIT_CACHE", str(tmp_path / "cache"))
    counts, call = [], FrozenModel.__call__
    monkeypatch.setattr(
        FrozenModel, "__call__", lambda self, x, *rest: counts.append(len(x.planes)) or call(self, x, *rest)
    )

    def embedded(protocol, weights, source, *settings):
        counts.clear()
        evaluate(protocol, "linear.steps=2", *settings, weights=[weights], data=[source.address])
        return sum(counts)

    return embedded


def test_a_second_classifier_costs_no_forward_pass(embedded, pretrained, noisy):
    assert embedded("linear", pretrained, noisy) == 120
    for protocol, *settings in (["knn"], ["knn", "features.channels=mean", "features.blocks=2"], ["subsets"]):
        assert embedded(protocol, pretrained, noisy, *settings) == 0


def test_whatever_changes_features_misses_the_cache(embedded, pretrained, noisy, tmp_path):
    assert embedded("knn", pretrained, noisy, "precision=fp32") == 99
    for setting in ("input.size=8", "input.interpolation=bilinear", "stats=per-image", "channels=x", "precision=fp64"):
        assert embedded("knn", pretrained, noisy, "precision=fp32", setting) == 99
    for seed in (1, 2):  # other weights at one address
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        run = pretrain(*MICRO, "steps=0", "eval_every=0", f"seed={seed}", data=[noisy.address], out=tmp_path / "run")
        assert embedded("knn", run, noisy) == 99
    images = np.arange(4 * 64, dtype=np.uint8).reshape(4, 1, 8, 8)
    for images[3, 0, 0, 0] in (0, 1):  # another test pixel at one address, so with the same statistics
        shutil.rmtree(tmp_path / "sets", ignore_errors=True)
        source = pack_arrays(tmp_path / "sets/set", images, label="abab", split=["train"] * 2 + ["test"] * 2)
        assert embedded("knn", pretrained, source) == 4


def test_a_damaged_or_unwritable_cache_only_costs_time(embedded, pretrained, noisy, tmp_path, monkeypatch):
    embedded("knn", pretrained, noisy)
    cut, flipped = (tmp_path / "cache/features").iterdir()
    cut.write_bytes(cut.read_bytes()[:-9])
    flipped.write_bytes(flipped.read_bytes()[:-4] + b"\1\2\3\4")
    assert [embedded("knn", pretrained, noisy) for _ in range(2)] == [99, 0]
    monkeypatch.setenv("ICVIT_CACHE", str(cut))
    assert embedded("knn", pretrained, noisy) == 99


@pytest.mark.parametrize(
    "choice", [FeatureConfig(1, False), FeatureConfig(2, True), FeatureConfig(3, False, "mean", False)]
)
def test_parts_of_the_cache_are_the_features_asked_for(pretrained, noisy, choice, monkeypatch):
    monkeypatch.setattr("icvit.inference.encoders.base.MAX_ROWS", 16)
    config, weights = EvalConfig(features=choice, precision="fp32"), load_weights(pretrained)
    encoder = open_weights(weights, noisy, None, config, torch.device("cpu"), self_contained=True)
    plain = encoder.run(noisy.table("test"))["features"].flatten(1)
    cached = feature_cache.features_of(encoder, cached=True).joined(["test"], choice)
    torch.testing.assert_close(cached.sort().values, plain.sort().values)  # the columns are in another order


def test_details_agree_with_scikit_learn_and_the_binomial_interval():
    truth = torch.randint(1, 4, (2000,))
    predictions = truth.where(torch.rand(2000) < 0.6, torch.randint(4, (2000,)))
    found = SingleLabel().details(predictions, truth, "abcd", pa.chunked_array([np.arange(2000)]), 0)
    assert found["confusion"] == confusion_matrix(truth, predictions).tolist()
    expected = np.transpose(precision_recall_fscore_support(truth, predictions, labels=[1, 2, 3]))
    np.testing.assert_allclose([list(found["per_class"][name].values()) for name in "bcd"], expected)
    half = 1.96 * np.sqrt(found["accuracy"] * (1 - found["accuracy"]) / 2000)
    assert found["interval"] == pytest.approx([found["accuracy"] - half, found["accuracy"] + half], abs=0.003)
    assert found["macro_f1_interval"][0] < found["macro_f1"] < found["macro_f1_interval"][1]


def test_copies_of_a_row_within_its_group_do_not_narrow_the_interval():
    truth, predictions, rows = torch.randint(2, (50,)), torch.randint(2, (50,)), np.arange(50)
    once, copied = (
        SingleLabel().details(predictions[some], truth[some], "ab", pa.chunked_array([some]), 0)
        for some in (rows, rows.repeat(20))
    )
    assert copied["interval"] == pytest.approx(once["interval"]) and copied["resampled"] == "groups"


def test_folds_spread_a_class_that_has_few_groups(tmp_path):
    fields = [number // 3 for number in range(30)]  # two for each of five classes
    columns = {"label": [f"class {field // 2}" for field in fields], "group": fields}
    source = pack_arrays(tmp_path / "cells", np.random.default_rng(0).random((30, 1, 4, 4)), **columns)
    for seed in range(5):
        problem = build_problem(source, "val", EvalConfig(folds=2, seed=seed), chooses=False)
        assert [len(problem.labels[part.train].unique()) for part in problem.partitions] == [5, 5]


def test_folds_keep_groups_apart_and_never_see_test_rows(noisy):
    problem = build_problem(noisy, "test", EvalConfig(folds=4, group="well"), chooses=True)
    wells = problem.rows["meta.well"].to_numpy()
    assert sorted(problem.scored) == list(range(81)) and "test" not in problem.rows["split"].to_pylist()
    for train, scored, validation in problem.partitions:
        assert not set(wells[train]) & set(wells[scored]) and set(validation) < set(train)
        assert not set(wells[np.setdiff1d(train, validation)]) & set(wells[validation])


def test_few_shot_rows_are_nested_and_hold_every_class(noisy):
    problem = build_problem(noisy, "test", EvalConfig(), chooses=False)
    few, more = (few_shot(problem.partitions[0], problem.rows, fraction, 0).train for fraction in (0.001, 0.5))
    assert set(few) < set(more) and [problem.labels[rows].bincount().tolist() for rows in (few, more)] == [
        [1] * 3,
        [10] * 3,
    ]


@pytest.mark.parametrize("protocol", ["knn", "linear"])
def test_several_labels_an_image(protocol, pretrained, tmp_path):
    downloads.write_hpa(tmp_path / "HPA")
    source = shards(tmp_path / "HPA", tmp_path / "hpa", format="hpa", workers=0)
    (result,) = evaluate(protocol, "knn.k=3", "linear.steps=100", weights=[pretrained], data=[source.address])
    assert result["classes"] == ["Cytosol", "Nucleoli"] and result["mean_average_precision"] == result["accuracy"] == 1


def test_several_weights_give_one_table_and_results_are_saved_in_their_folders(
    pretrained, noisy, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name in ("one", "[two]"):
        shutil.copytree(pretrained, name, ignore=shutil.ignore_patterns("scores"))
    words = ["--weights", "one", "--weights", "[two]", "--data", noisy.address, "fractions=0.5", "partial=x"]
    program.main(["eval", "linear", *words, "folds=2", "linear.steps=50"], standalone_mode=False)
    shown = capsys.readouterr().out
    assert shown.count("95% interval") == 1 and "[two]" in shown and ", 1 of its channels" in shown
    saved = [json.loads(path.read_text()) for path in tmp_path.glob("one/scores/linear-noisy-folds-*.json")]
    assert sorted(result["channels"] for result in saved) == [["x"], ["x", "y", "z"]]
    for result in saved:
        assert (result["format_version"], result["weights_fingerprint"]) == (1, load_weights("one").fingerprint)
        assert np.trace(result["confusion"]) / 81 == pytest.approx(result["accuracy"]) and result["accuracy"] > 0.5


@pytest.mark.parametrize(
    ("protocol", "setting", "message"),
    [
        ("knn", "group=wel", "Did you mean well"),
        ("knn", "group=well", "'w3' of noisy is in both train and test"),
        ("knn", "folds=100", "needs as many groups"),
        ("knn", "fractions=10", "at most 1"),
        ("knn", "partial=w", "no channel 'w'"),
        ("linear", "linear.rates=1e30", "diverged"),
        ("accuracy", "seed=0", "no classifier"),
    ],
)
def test_mistakes_are_named(pretrained, noisy, protocol, setting, message):
    with pytest.raises(UserError, match=message):
        evaluate(protocol, setting, weights=[pretrained], data=[noisy.address])
