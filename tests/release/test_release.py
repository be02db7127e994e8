"""What the first release stored still opens, resumes and gives the same numbers. write_release.py wrote the files."""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
import torch
from support import ROOT
from write_release import CHANNELS, EXACT, FILES, RUNS, WEIGHTS, documented_settings, features, images, logged, train

import icvit
from icvit.weights.matching import choose_scaling
from icvit.weights.store import load_weights

EXPECTED = json.loads((FILES / "expected.json").read_text())
ARRAYS = dict(np.load(FILES / "expected.npz"))

# The names of the release's docs/api.md, each with the parameters that may be given by keyword.
API = {
    "load": "weights channels stats source",
    "Embedder": "weights settings channels stats source",
    "ShardDataset": "shards split channels",
    "shards": "source out format channels axes reduce tile crop pattern upsample nodata split group remap name seed "
    "append overwrite skip_bad workers",
    "pretrain": "data out weights",
    "finetune": "data out weights",
    "export": "weights out format size",
    "embed": "weights data out channels",
    "evaluate": "protocol weights data split channels",
    "evaluate_chammi": "weights data",
    "inspect": "path",
    "report": "out data size",
    "demo": "out",
}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "files"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # the numbers are a CPU's


def test_shards_hold_their_pixels_labels_and_columns():
    dataset = icvit.ShardDataset("shards")
    np.testing.assert_array_equal(np.stack([sample["image"] for sample in dataset]), images())
    assert (dataset.channels, dataset.classes) == (CHANNELS, ["flat", "striped"])
    assert dataset.labels.tolist() == ["flat", "striped"] * 15
    assert [sample["label"] for sample in dataset] == [0, 1] * 15
    assert dataset.rows["meta.well"].to_pylist() == [f"A{number:02d}" for number in range(30)]
    assert dataset.source.fingerprint == EXPECTED["fingerprints"]["shards"]
    assert icvit.inspect("shards", checksums=True)["sources"][0]["samples"] == 30


@pytest.mark.parametrize("weights", ["backbone", "finetuned"])
def test_weights_are_not_given_numbers_that_are_now_read_otherwise(weights):
    tifffile.imwrite("a.tif", images()[0], photometric="miniswhite", metadata={"axes": "CYX"})
    now = icvit.shards("a.tif", "now", channels=CHANNELS, workers=0)
    before = icvit.shards("a.tif", "before", channels=CHANNELS, workers=0, as_stored=True)
    load_weights(weights).save(Path("copy"))
    description = load_weights("copy").description
    with pytest.raises(icvit.UserError, match=r"white-is-zero.*--as-stored"):
        choose_scaling(description, now, CHANNELS, None, None)
    assert choose_scaling(description, before, CHANNELS, None, None).origin.startswith("weights:")


@pytest.mark.parametrize("weights", [*WEIGHTS, "imported"])
def test_weights_keep_their_fingerprint(weights):
    assert load_weights(weights).fingerprint == EXPECTED["fingerprints"][weights]
    assert icvit.inspect(weights)


@pytest.mark.parametrize("weights", WEIGHTS)
def test_weights_give_their_features(weights):
    np.testing.assert_allclose(features(weights), ARRAYS[weights], atol=1e-4)


def test_a_classifier_gives_its_logits():
    np.testing.assert_allclose(icvit.load("finetuned").logits(images()[:8]).detach(), ARRAYS["logits"], atol=1e-4)


@pytest.mark.parametrize("run", RUNS)
def test_the_old_command_resumes_a_run_as_it_would_have_gone_on(run, capsys):
    steps = logged(train(run))
    assert "Resuming after step 3" in capsys.readouterr().err
    for step, values in EXPECTED["logged"][run].items():
        assert {key: steps[step][key] for key in values} == pytest.approx(values, rel=1e-4, abs=1e-5)
    # Muon's iteration runs in bf16, which magnifies a difference in rounding.
    np.testing.assert_allclose(features(run), ARRAYS[f"finished {run}"], atol=5e-3)


@pytest.mark.parametrize("weights", ["backbone", "finetuned"])
def test_an_embedding_table_is_still_this_jobs_own_and_is_computed_alike(weights):
    table = Path(f"{weights}.parquet")
    written = table.stat().st_mtime_ns
    icvit.embed(*EXACT, weights=weights, data="shards", out=table)
    assert table.stat().st_mtime_ns == written
    old, new = map(pq.read_table, (table, icvit.embed(*EXACT, weights=weights, data="shards", out="new.parquet")))
    assert new.column_names == old.column_names
    for name in old.column_names:
        assert new[name].to_pylist() == pytest.approx(old[name].to_pylist(), abs=1e-4)


def test_an_export_is_still_this_jobs_own_and_its_card_gains_the_saved_score():
    icvit.export("backbone", out="transformers", format="transformers")
    assert "| knn | cells | test |" in Path("transformers/README.md").read_text()


@pytest.mark.parametrize("name", API)
def test_the_api_keeps_its_names(name):
    assert set(API[name].split()) <= set(inspect.signature(getattr(icvit, name)).parameters)


def test_a_model_keeps_its_names():
    model = icvit.load("finetuned")
    assert isinstance(model, icvit.Model) and issubclass(icvit.UserError, Exception)
    assert (model.channels, model.classes) == (CHANNELS, ["flat", "striped"])
    assert model(images()[:3]).shape == (3, 8)
    assert model.channel_features(images()[:3]).shape == (3, 2, 8)
    assert model.patch_features(images()[:3]).shape == (3, 2, 4, 4, 8)


def test_every_setting_is_still_documented():
    """test_docs.py holds the page to the code."""
    today = documented_settings(ROOT / "docs" / "config.md")
    for command, keys in EXPECTED["settings"].items():
        assert set(keys) <= set(today[command])
