"""Several encoders in one command: their differences, their failures and the files of their table."""

import csv
import functools
import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from click.testing import CliRunner
from scipy import special, stats
from support import icvit as run
from support import pack_arrays

import icvit
from icvit.cli import scoring
from icvit.evaluation import comparison


def compared(right, groups):
    """`right` is (encoders, rows)."""
    rows, truth = pa.table({"row": np.arange(len(groups)), "group": groups}), torch.ones(len(groups), dtype=torch.int64)
    results = [
        {"weights": number, "source": "a", "accuracy": own.mean()}
        | {comparison.JACKKNIFE: comparison.accuracy_jackknife(torch.from_numpy(own.astype(np.int64)), truth, rows)}
        for number, own in enumerate(right)
    ]
    comparison.compare(results)
    return [result["difference"] for result in results]


def test_for_two_encoders_and_equal_groups_it_is_the_paired_t_interval():
    right = np.random.default_rng(0).random((2, 12, 500)) < np.array([0.8, 0.7])[:, None, None]
    best, other = compared(right.reshape(2, -1), np.repeat(np.arange(12), 500))
    expected = stats.ttest_rel(*right.mean(axis=2)[::-1]).confidence_interval()
    assert other["interval"] == pytest.approx(list(expected), abs=2e-5)
    assert (best["verdict"], other["verdict"], other["best"]) == ("best", "worse", 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("skills", "groups", "size"), [([1, 0.7], 6, 60), ([1, 1], 15, 40), ([1, 0.5], 300, 1), ([1] * 5, 8, 60)]
)
def test_the_intervals_cover_the_truth_at_their_rate(skills, groups, size, monkeypatch):
    """Groups differ in size and difficulty, and each suits some encoders better than others."""
    monkeypatch.setattr(comparison, "_critical_value", functools.cache(comparison._critical_value))
    rng, skills, covered = np.random.default_rng(0), np.array(skills), []
    truth = special.ndtr(skills / np.sqrt(0.5**2 + 0.3**2 + 1))
    for _ in range(1000):
        group = np.repeat(np.arange(groups), rng.integers(size // 3 + 1, 2 * size, groups))
        effects = rng.normal(0, 0.5, groups) + rng.normal(0, 0.3, (len(skills), groups))
        noise = 0.8 * rng.normal(size=len(group)) + 0.6 * rng.normal(size=(len(skills), len(group)))
        differences = compared(skills[:, None] + effects[:, group] + noise > 0, group)
        ends = [(each["interval"], truth[n] - truth[each["best"]]) for n, each in enumerate(differences)]
        covered.append(all(interval[0] <= value <= interval[1] for interval, value in ends if interval))
    assert 0.93 <= np.mean(covered) <= 0.98


def test_a_few_rows_or_a_few_groups_prove_nothing():
    right = np.ones((2, 400), bool)
    right[1, :4] = False  # a sign test gives p = 0.125
    assert compared(right, np.arange(400))[1]["verdict"] == "within noise"
    assert compared(right, np.arange(400) % 4)[1]["verdict"] == "too few groups"


@pytest.fixture(scope="module")
def plates(tmp_path_factory):
    """Brightness tells the site and the plate, and nothing tells the label. The splits go by plate."""
    plate, site, rng = np.arange(240) // 60, np.arange(240) % 2, np.random.default_rng(0)
    images = rng.normal(0, 1, (240, 2, 8, 8)) + 9 * np.stack([plate, site], axis=1)[..., None, None]
    columns = {"label": rng.choice(["a", "=b<i>"], 240), "split": np.array(["train", "train", "val", "test"])[plate]}
    folder = tmp_path_factory.mktemp("plates") / "plates"
    return pack_arrays(folder, images.astype(np.float32), **columns, plate=plate, Metadata_Site=site).address


def test_any_column_can_be_the_label(plates):
    label, site, plate = icvit.evaluate("linear", "label=label,site,plate", weights="intensity", data=plates)
    assert "label" not in label and label["accuracy"] < 0.7
    assert (site["label"], site["classes"], site["accuracy"]) == ("site", ["0", "1"], 1)
    assert "absent from training" in plate["error"] and "folds=5" in plate["error"]
    assert icvit.evaluate("linear", "label=plate", "folds=5", weights="intensity", data=plates)[0]["accuracy"] > 0.9
    with pytest.raises(icvit.UserError, match="Did you mean plate"):
        icvit.evaluate("knn", "label=plat", weights="intensity", data=plates)


def test_beside_other_encoders_a_vit_searches_only_the_rates(plates, pretrained):
    def choices(*settings, others=()):
        results = icvit.evaluate(
            "linear", "label=site", "features.blocks=2", *settings, weights=[pretrained, *others], data=plates
        )
        return results[0]["probe"]["blocks"]

    assert choices(others=["intensity"]) == 2
    assert choices() == choices("linear.features=grid", others=["intensity"]) == 1


@pytest.mark.slow
def test_one_command_prints_and_writes_the_table_and_a_failure_loses_nothing(plates, pretrained, tmp_path):
    odd = icvit.export(pretrained, out=tmp_path / "=1+1<b>")
    weights = [word for each in ("no-such-run", odd.name, "intensity", "random") for word in ("--weights", each)]
    done = run("eval", "knn", "tiny", "label=site", *weights, "--data", plates, "--out", "scores", cwd=tmp_path, code=2)
    assert "1 of the 4 scores are missing" in done.stderr and "no-such-run does not exist" in done.stderr
    assert all(text in done.stdout for text in ("plates, by site", "from the best", "16 px, data stats", "best"))
    failed, *results = json.loads((tmp_path / "scores/knn-test.json").read_text())["results"]
    assert failed["weights"] == "no-such-run" and all(result["images_per_s"] > 0 for result in results)
    rows = list(csv.DictReader((tmp_path / "scores/knn-test.csv").read_text().splitlines()))
    assert [row["weights"] for row in rows] == ["no-such-run", "'=1+1<b>", "intensity", "random"]
    assert [float(row["interval_low"]) for row in rows[1:]] == [result["interval"][0] for result in results]
    for page in (
        tmp_path / "scores/knn-test.html",
        icvit.report(tmp_path / "scores/knn-test.json", out=tmp_path / "r.html"),
    ):
        text = page.read_text()
        assert "<td>=1+1&lt;b&gt;</td>" in text and "image/svg+xml" in text and "No score for no-such-run" in text
    with pytest.raises(icvit.UserError, match="--overwrite"):
        icvit.evaluate("knn", weights="intensity", data=plates, out=tmp_path / "scores/knn-test.csv")


def test_a_failure_is_said_and_keeps_its_place(plates, capsys):
    results = icvit.evaluate("knn", weights=iter(["intensity", "mistyped"]), data=plates)
    assert [(each["weights"], "error" in each) for each in results] == [("intensity", False), ("mistyped", True)]
    assert capsys.readouterr().err.count("No score for mistyped: mistyped does not exist") == 1


def test_of_several_processes_only_the_first_exits_with_a_failure(plates, monkeypatch):
    """torchrun stops all once one has failed, and the first may still be writing the other scores."""
    words = ["knn", "--weights", "intensity", "--weights", "missing", "--data", plates]
    assert "1 of the 2 scores" in str(CliRunner().invoke(scoring.evaluate, words).exception)
    monkeypatch.setenv("RANK", "1")
    assert CliRunner().invoke(scoring.evaluate, words).exit_code == 0


def test_an_output_that_cannot_be_written_is_refused_before_any_work(plates, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(icvit.UserError, match="is a file"):
        icvit.evaluate("knn", weights=lambda images: 1 / 0, data=plates, out=tmp_path / "file/scores")


def test_if_nothing_is_scored_the_error_is_raised(plates):
    with pytest.raises(ZeroDivisionError):
        icvit.evaluate("knn", weights=[lambda images: 1 / 0, lambda images: images[:1]], data=plates)
