"""Regression: training, scores and exports."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_absolute_error, r2_score
from support import DEVICES
from target_support import TRAINING, disc

import icvit
from icvit.commands.train import dry_run
from icvit.data.images import fit_square
from icvit.errors import UserError
from icvit.evaluation.ridge import fit_ridge
from icvit.runs.run import Run
from icvit.targets.numbers import Number


def images_and_truth(source, split):
    rows = source.table(split).to_pylist()
    return [source.read(row["shard"], row["slot"], [0, 1]) for row in rows], [row["target"] for row in rows]


def test_areas_are_learned_in_their_units_from_images_of_two_sizes(regressor, areas):
    (result,) = icvit.evaluate("accuracy", "precision=fp32", weights=regressor, data=areas.address)
    images, truth = images_and_truth(areas, "test")
    predicted = icvit.load(regressor, "precision=fp32").predict(images)
    assert result["r2"] == pytest.approx(r2_score(truth, predicted), abs=1e-5) and result["r2"] > 0.9
    assert result["mae"] == pytest.approx(mean_absolute_error(truth, predicted), rel=1e-4)
    assert all(result[f"{name}_interval"][0] < result[name] < result[f"{name}_interval"][1] for name in ("r2", "mae"))


def test_training_sees_what_prediction_sees_and_nothing_that_changes_an_area(areas, regressor, tmp_path):
    request = dry_run(
        "finetune", *TRAINING, "steps=5000", "sampling.kind=none", "adapt=false", data=areas.address, out=tmp_path
    )
    method, (images, truth) = request.build(torch.device("cpu")), images_and_truth(areas, "train")
    ((batch,),) = method.batches(0)
    prepared = icvit.load(regressor).prepare(images).flatten(1).sort().values
    for view, area in zip(method.objective._inputs(batch)[0], batch.targets, strict=True):
        distances = (prepared - view.flatten().sort().values).abs().amax(dim=1)  # flips and turns only move pixels
        assert distances.min() < 1e-4 and truth[distances.argmin()] == area
    assert dry_run("finetune", *TRAINING, "steps=5000", data=areas.address, out=tmp_path).config.mix.strength == 0


def test_an_image_that_would_have_to_be_shrunk_is_refused(regressor):
    image, _ = disc(5, 40, np.random.default_rng(0))
    with pytest.raises(UserError, match="up to 32 pixels a side, and one has 40 x 40"):
        icvit.load(regressor).predict(image)
    assert np.isfinite(icvit.load(regressor, "input.fit=pad").predict(image))


@pytest.mark.parametrize("device", DEVICES)
def test_any_unit_trains_alike(areas, tmp_path, device):
    lines = [
        f"{areas.address}-raw/{r['id']},{r['split']},{(r['target'] - 5000) * 1e-9}" for r in areas.table().to_pylist()
    ]
    (tmp_path / "list.csv").write_text("\n".join(["path,split,area", *lines]))
    small = icvit.shards(tmp_path / "list.csv", tmp_path / "small", channels=["a", "b"], axes="CYX", target="area")
    runs = [
        icvit.finetune("dcvit", *TRAINING, "steps=6", "log_every=1", data=s.address, out=tmp_path / f"{s.name}-run")
        for s in (areas, small)
    ]
    first, second = ([row["loss"] for row in Run(run).metrics() if "loss" in row] for run in runs)
    assert first == pytest.approx(second, rel=0.01) and 0.2 < first[0] < 3


def test_numbers_that_float32_cannot_tell_apart_are_refused(areas, tmp_path):
    lines = [f"{areas.address}-raw/{r['id']},{r['split']},{r['target'] + 1.7e9}" for r in areas.table().to_pylist()]
    (tmp_path / "list.csv").write_text("\n".join(["path,split,time", *lines[:20]]))
    times = icvit.shards(tmp_path / "list.csv", tmp_path / "times", axes="CYX", target="time", workers=1)
    with pytest.raises(UserError, match="Subtract 1700005"):
        icvit.finetune(*TRAINING, data=times.address, out=tmp_path / "run")


@pytest.mark.parametrize("fit", ["crop", "squeeze"])
def test_a_span_keeps_the_scale_of_training_whatever_the_fit(fit):
    image = torch.rand(1, 1, 6, 10)
    assert torch.equal(fit_square(image, 16, fit, "bicubic", 32), fit_square(image, 16, "pad", "bicubic", 32))


def test_intervals_resample_whole_groups():
    rng = np.random.default_rng(0)
    truth, errors = torch.tensor(rng.normal(size=(400, 1))), torch.tensor(rng.normal(size=(20, 1))).repeat(20, 1)
    by_group, by_row = (
        Number().details(truth + errors, truth, ["x"], pa.chunked_array([np.arange(400) % count]), 0)
        for count in (20, 400)
    )
    assert np.ptp(by_group["mae_interval"]) / np.ptp(by_row["mae_interval"]) == pytest.approx(20**0.5, rel=0.25)


@pytest.mark.parametrize("width", [7, 90])
def test_the_probe_is_scikit_learns_ridge(width):
    features = torch.randn(60, width, dtype=torch.float64) * torch.rand(width) * 100 + 50
    goals, rows = features[:, :2] + 20 * torch.randn(60, 2), np.arange(60)
    readout = fit_ridge(features, goals, rows[:50], rows[40:50])
    standard = (features - features[:50].mean(dim=0)) / features[:50].std(dim=0, correction=0)
    theirs = Ridge(alpha=50 * readout.penalty).fit(standard[:50], goals[:50])
    np.testing.assert_allclose(readout(features), theirs.predict(standard), rtol=1e-6)


def test_frozen_encoders_are_compared_on_numbers(regressor, areas, tmp_path):
    ours, plain = icvit.evaluate("linear", weights=[regressor, "intensity"], data=areas.address, out=tmp_path)
    assert ours["r2"] > 0.9 and ours["difference"]["measure"] == "r2"
    page = (tmp_path / "linear-test.html").read_text()
    assert f"{plain['r2']:.4g}" in page and f"{plain['mae']:.4g}" in page and "Accuracy" not in page


@pytest.mark.slow
def test_cards_reports_and_onnx_speak_of_measurements(regressor, areas, tmp_path):
    pytest.importorskip("onnxruntime")
    (score,) = icvit.evaluate("accuracy", weights=regressor, data=areas.address)
    card = (icvit.export(regressor, out=tmp_path / "onnx", format="onnx") / "README.md").read_text()
    page = icvit.report(regressor, out=tmp_path / "page.html").read_text()
    assert all(f"{score['r2']:.4g}" in text and "R²" in text for text in (card, page))
    assert "Its measurements" in card and "Predicted and true area" in page and ", predicted 5" in page
    assert icvit.inspect(icvit.export(regressor, out=tmp_path / "own"))["predicts"] == "measurements"
    scope = {"FOLDER": tmp_path / "onnx", "raw": np.stack(images_and_truth(areas, "test")[0][::2])}
    assert scope["raw"].shape[-1] == 16  # half of the largest, and the model's own size
    exec(card.split("```python")[1].split("```")[0], scope)
    expected = icvit.load(regressor, "precision=fp32").predict(scope["raw"])
    np.testing.assert_allclose(scope["logits"][:, 0], expected, atol=0.1)
