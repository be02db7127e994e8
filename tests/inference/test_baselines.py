"""`intensity`, `random` and a program's own functions."""

import json
import os

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from support import MICRO, ROOT, pack_arrays
from support import icvit as run

import icvit
from icvit.config import load, preset_names
from icvit.evaluation.config import EvalConfig
from icvit.inference.encoders.intensity import NAMES, measure


def test_intensity_is_the_plain_statistics_of_the_valid_pixels():
    planes = np.random.default_rng(0).normal(5, 9, (2, 16, 24)).astype(np.float32)
    planes[1, :9, :11] = np.nan
    found = dict(zip(NAMES, measure(planes).T, strict=True))
    border = planes.copy()
    border[:, 2:-2, 3:-3] = np.nan
    expected = {
        "mean": np.nanmean(planes, (1, 2)),
        "std": np.nanstd(planes, (1, 2)),
        "q90": np.nanquantile(planes, 0.9, (1, 2), method="nearest"),
        "centre": np.nanmean(planes[:, 6:10, 9:15], (1, 2)),
        "border": np.nanmean(border, (1, 2)),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(found[name] ** 3, values, rtol=1e-4, err_msg=name)


def test_texture_ignores_gain_and_offset_and_odd_planes_are_finite():
    planes = np.random.default_rng(0).random((2, 12, 12), np.float32)
    shape = slice(NAMES.index("centre_contrast"), None)
    np.testing.assert_allclose(measure(planes * 50 + 7)[:, shape], measure(planes)[:, shape], atol=1e-4)
    for odd in (np.zeros((1, 4, 4)), np.full((1, 4, 4), np.nan), np.ones((1, 1, 1)), planes[:, :1] * 1e30):
        assert np.isfinite(measure(odd.astype(np.float32))).all()


def test_intensity_needs_no_statistics_and_takes_any_sizes(tmp_path):
    source = pack_arrays(tmp_path / "cells", [np.full((2, 5 + n, 8), n**3, np.uint16) for n in range(4)], ["a", "b"])
    table = pq.read_table(icvit.embed(weights="intensity", data=source.address, out=tmp_path / "e.parquet"))
    assert table["b_mean"].to_pylist() == pytest.approx([0, 1, 2, 3])


def test_random_is_the_untrained_model(data, pretrained, tmp_path):
    untrained = icvit.pretrain(*MICRO, "steps=0", data=data[0], out=tmp_path / "untrained")
    tables = [
        pq.read_table(icvit.embed(MICRO[0], "stats=data", weights=weights, data=data[0], out=tmp_path / f"{n}.parquet"))
        for n, weights in enumerate([untrained, "random"])
    ]
    assert tables[0].equals(tables[1])
    own, twin = icvit.evaluate("knn", "features.levels=true", weights=[pretrained, "random"], data=data[0])
    assert (twin["feature_width"], twin["input_size"]) == (own["feature_width"], own["input_size"])
    (tiny,) = icvit.evaluate("knn", "tiny", "features.levels=false", weights="random", data=data[1])
    assert tiny["feature_width"] == 2 * 2 * 128


def test_a_run_that_is_named_like_a_baseline_is_still_that_run(data, pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    icvit.export(pretrained, out="intensity")
    assert icvit.evaluate("knn", weights="intensity", data=data[0])[0]["step"] == 4


def test_every_preset_may_stand_in_an_eval(data):
    assert load(EvalConfig, preset_names()).model.width == 384  # vit-s8 comes last
    with pytest.raises(icvit.UserError, match="no setting 'steps'"):
        load(EvalConfig, ["tiny", "steps=3"])


def test_any_callable_is_an_encoder(data, tmp_path):
    def spread(images):
        return np.std(np.asarray(images), axis=(2, 3))

    module = torch.nn.Sequential(torch.nn.Dropout(1), torch.nn.Flatten())
    results = icvit.evaluate("knn", weights=[spread, module, lambda images: images[:1]], data=data[0])
    assert [(result["weights"], result.get("accuracy")) for result in results[:2]] == [("spread", 1), ("Sequential", 1)]
    assert module.training and "a row for each image" in results[2]["error"]
    table = pq.read_table(icvit.embed(weights=spread, data=data[0], out=tmp_path / "e.parquet"))
    assert table["feature_1"][0].as_py() == pytest.approx(icvit.ShardDataset(data[0])[0]["image"][1].numpy().std())
    with pytest.raises(icvit.UserError, match="holds other features"):  # nothing shows that it is the same function
        icvit.embed(weights=spread, data=data[0], out=tmp_path / "e.parquet")


def test_subsets_take_a_baseline(data):
    (result,) = icvit.evaluate("subsets", weights="intensity", data=data[0])
    assert [row["mean"] for row in result["by_size"]] == [1, 1, 1]


@pytest.mark.slow
def test_an_encoder_is_one_file_outside_the_package(data):
    paths = os.pathsep.join([str(ROOT / "tests/plugins"), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"ICVIT_PLUGINS": "toy_encoder", "PYTHONPATH": paths}
    done = run("eval", "knn", "--weights", "thumbnail:2", "--data", data[0], "--json", env=environment)
    assert [json.loads(done.stdout)[key] for key in ("accuracy", "feature_width", "input_size")] == [1, 3 * 4, 2]
