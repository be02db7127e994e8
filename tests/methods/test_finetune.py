import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from support import (
    BASICS,
    MICRO,
    MODEL,
    ROOT,
    assert_same_tensors,
    final_tensors,
    icvit,
    pack_arrays,
    pack_stripes,
)

from icvit import config as configs
from icvit.commands.embed import embed
from icvit.commands.evaluate import evaluate
from icvit.commands.export import export
from icvit.commands.train import finetune, pretrain
from icvit.errors import UserError
from icvit.methods.supervised.config import FinetuneConfig
from icvit.methods.supervised.method import Supervised
from icvit.packing.sources import open_sources
from icvit.runs.run import Run
from icvit.training.trainer import Trainer
from icvit.weights.store import load_weights

CPU = torch.device("cpu")
HOSTS = ["chadavit", "channelvit", "dichavit", "chamaevit", "chamaevit masking.shared=true"]
RECIPES = [*HOSTS, *(f"{host} dcvit" for host in HOSTS), "early-fusion", "depthwise", "template-mixing", "hypernet"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_trains_reloads_and_can_overfit_a_batch(data, pretrained, recipe, tmp_path, monkeypatch):
    data, weights = data[:1], pretrained
    live, initialise = [], Supervised.__init__
    monkeypatch.setattr(
        Supervised, "__init__", lambda job, *given, **named: live.append(job) or initialise(job, *given, **named)
    )
    run = finetune(
        *recipe.split(), *BASICS, "keep=last", "eval_every=0", data=data, weights=weights, out=tmp_path / "run"
    )
    config = configs.load(
        FinetuneConfig, [str(run / "config.yaml"), "steps=300", "optimizer={lr: 1e-3, warmup: 0.01}", "precision=auto"]
    )
    assert config.model == load_weights(weights).description.backbone
    job = Supervised(config, open_sources([str(data[0])]), load_weights(weights), CPU)
    trainer = Trainer(job.objective, config, CPU, compiled=False)
    images, reloaded = torch.randn(2, 3, 16, 16), load_weights(export(run, out=tmp_path / "export")).model()
    inputs = images, torch.arange(3), 0, torch.randn(2, 3, 4)
    assert torch.equal(reloaded(*inputs)[1], live[0].objective.model(*inputs)[1])

    batch = job.batches(next(step for step in range(99) if len(job.batches.plan(step, 0).shown) == 3))
    logits = []
    job.objective.model.classifier.register_forward_hook(lambda _module, _inputs, output: logits.append(output))
    for step in range(300):
        trainer(batch, step)
        if torch.equal(logits[-1].argmax(dim=1), batch[0][0].targets):
            break
    assert torch.equal(logits[-1].argmax(dim=1), batch[0][0].targets) and len(batch[0][0].targets.unique()) > 1


@pytest.fixture(scope="module")
def finetuned(data, pretrained, tmp_path_factory):
    """One DC-ViT for sources of 3, 2 and 13 channels."""
    settings = [
        "dcvit",
        *BASICS,
        "steps=40",
        "optimizer.lr=3e-3",
        "encoder.alpha_per_source=true",
        "checkpoint_every=25",
    ]
    return finetune(*settings, data=data, weights=pretrained, out=tmp_path_factory.mktemp("finetuned"))


@pytest.mark.slow
def test_one_run_learns_sources_of_2_3_and_13_channels(finetuned, data):
    arguments = [word for address in data for word in ("--data", address)]
    results = json.loads(icvit("eval", "accuracy", "--weights", finetuned, *arguments, "--json").stdout)["results"]
    assert [(len(result["channels"]), result["accuracy"]) for result in results] == [(3, 1), (2, 1), (13, 1)]
    (result,) = evaluate("accuracy", "partial=B7,B2", weights=[finetuned], data=data[2:])
    assert result["partial"]["channels"] == ["B7", "B2"] and result["partial"]["accuracy"] == 1
    assert len(set(load_weights(finetuned).tensors["backbone.blocks.0.attn.alpha"].tolist())) == 3


def test_embeddings_carry_predictions_and_channel_weights(finetuned, data, tmp_path):
    table = pq.read_table(embed(weights=finetuned, data=data[1], out=tmp_path / "e.parquet")).to_pydict()
    assert table["Metadata_prediction"] == table["Metadata_label"]
    for columns in (["probability_flat", "probability_striped"], ["weight_vv", "weight_vh"]):
        np.testing.assert_allclose(np.sum([table[f"Metadata_{name}"] for name in columns], axis=0), 1, atol=1e-5)


def test_a_resumed_run_equals_an_unbroken_one(finetuned, data, pretrained, tmp_path):
    broken = shutil.copytree(finetuned, tmp_path / "broken")
    Run(broken).checkpoints()[-1].unlink()
    finetune(str(finetuned / "config.yaml"), data=data, weights=pretrained, out=broken)
    assert_same_tensors(final_tensors(broken), final_tensors(finetuned))


def test_a_run_stands_for_its_best_validation_weights(tmp_path):
    rng = np.random.default_rng(0)  # labels are noise, so the score wanders
    images, splits = rng.integers(255, size=(80, 2, 16, 16), dtype=np.uint8), ["train", "val"] * 40
    data = [pack_arrays(tmp_path / "noise", images, label=rng.choice(["a", "b"], 80), split=splits).address]
    run = finetune(*MODEL, *BASICS, "steps=30", "eval_every=2", "optimizer.lr=0.01", data=data, out=tmp_path / "run")
    scores = [row["val_accuracy"] for row in Run(run).metrics() if "val_accuracy" in row]
    (result,) = evaluate("accuracy", "precision=fp32", weights=[run], data=data, split="val")
    assert result["accuracy"] == max(scores) > scores[-1]


def test_a_load_lists_what_is_new_and_a_frozen_backbone_stays(data, pretrained, tmp_path, capsys):
    run = finetune(
        "depthwise", *BASICS, "keep=last", "freeze_backbone=true", data=data, weights=pretrained, out=tmp_path
    )
    assert "New: level_embed, backbone.patch_embed.filter, " in capsys.readouterr().err
    before = {name: value for name, value in load_weights(pretrained).tensors.items() if "patch_embed" not in name}
    assert_same_tensors({name: load_weights(run).tensors[f"backbone.{name}"] for name in before}, before)
    assert final_tensors(run)["optimizer.exp_avg.model.backbone.patch_embed.filter"].any()


def test_early_fusion_weights_only_fit_early_fusion(data, tmp_path):
    fused = pretrain(*MICRO, "channels.mode=fused", data=data[:1], out=tmp_path / "fused")
    with pytest.raises(UserError, match="early-fusion ViT of the channels dna, actin, er"):
        finetune(*BASICS, data=data[:1], weights=fused, out=tmp_path / "refused")
    run = finetune("early-fusion", *BASICS, "steps=0", data=data[:1], weights=fused, out=tmp_path / "run")
    assert_same_tensors(final_tensors(run, "task.model.backbone."), load_weights(fused).tensors)


def test_several_labels_an_image_are_learned_one_by_one(tmp_path):
    lit = np.array([[1, 0], [0, 1], [1, 1]] * 10)
    images = (np.random.default_rng(0).normal(size=(30, 2, 16, 16)) + 5 * lit[..., None, None]).astype(np.float32)
    labels, splits = ["left", "right", "right; left"] * 10, ["train"] * 18 + ["val"] * 6 + ["test"] * 6
    data = [pack_arrays(tmp_path / "set", images, label=labels, split=splits).address]
    settings = ["early-fusion", "sampling.kind=none", "steps=60", "optimizer.lr=0.01"]
    run = finetune(*MODEL, *BASICS, *settings, data=data, out=tmp_path / "run")
    (result,) = evaluate("accuracy", weights=[run], data=data)
    assert result["accuracy"] == result["mean_average_precision"] == 1
    predictions = pq.read_table(embed(weights=run, data=data[0], out=tmp_path / "e.parquet"))["Metadata_prediction"]
    assert predictions.to_pylist()[:3] == ["left", "right", "left;right"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "b", "", "a"], "no label, such as '2.npy'"),
        ("abac", "class 'c' of '3.npy' is absent"),
        ("aaaa", "one class"),
    ],
)
def test_bad_labels_are_named_before_training(tmp_path, labels, message):
    source = pack_arrays(
        tmp_path / "set", np.zeros((4, 1, 4, 4), np.uint8), label=labels, split=["train"] * 3 + ["val"]
    )
    with pytest.raises(UserError, match=message):
        finetune(*MODEL, *BASICS, data=[source.address], out=tmp_path / "run")
    assert not Run(tmp_path / "run").exists()


def test_an_unknown_channel_or_a_missing_classifier_is_named(finetuned, pretrained, data, tmp_path):
    other = pack_stripes(tmp_path / "other", ["dna", "golgi"], "uint16", (16, 16), count=10).address
    with pytest.raises(UserError, match=r"not finetuned on the channel golgi.*cells has dna, actin, er"):
        evaluate("accuracy", weights=[finetuned], data=[other])
    assert evaluate("accuracy", weights=[finetuned], data=[other], channels=["dna"])[0]["samples"] == 2
    with pytest.raises(UserError, match="no classifier"):
        evaluate("accuracy", weights=[pretrained], data=data[:1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("hypernet dcvit", "no DC-ViT form"),
        ("depthwise dichavit", "no tokens per channel"),
        ("dcvit encoder.layers=0,2", "counts from 1 to 3"),
        ("freeze_backbone=true", "needs --weights"),
        ("pooling.kind=dag pooling.within=cls", "cls token per channel"),
    ],
)
def test_impossible_recipes_are_refused(data, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        finetune(*MODEL, *BASICS, *settings.split(), data=data, out=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("benchmark", ["chammi", "jumpcp", "so2sat"])
def test_every_experiment_builds(benchmark, monkeypatch):
    monkeypatch.chdir(ROOT)
    rows = re.findall(r"\| `(finetune/.*?)` \|", Path("finetune/README.md").read_text(encoding="utf-8"))
    words = [row.replace("SET", benchmark).split() for row in rows]
    for row in words:
        config = configs.load(FinetuneConfig, row)
        config.resolve(train_rows=1000)
        assert config.steps and config.model.image_size == (32 if benchmark == "so2sat" else 224)
    assert set(map(str, Path("finetune").glob(f"*{benchmark}.yaml"))) < {row[0] for row in words}


def test_the_weights_scaling_carries_over_and_overruled_settings_are_named(data, tmp_path, capsys):
    weights = pretrain(*MICRO, "steps=0", "data.normalize=per-image", data=data[0], out=tmp_path / "weights")
    run = finetune(*BASICS, "steps=0", "model.depth=9", data=data[0], weights=weights, out=tmp_path / "run")
    assert load_weights(run).description.normalize == "per-image" and "model.depth=3" in capsys.readouterr().err


def test_frozen_protocols_never_validate_on_rows_that_were_finetuned_on(tmp_path):
    images = np.random.default_rng(0).integers(255, size=(40, 1, 16, 16), dtype=np.uint8)
    data = pack_arrays(tmp_path / "noise", images, label="ab" * 20).address
    last = finetune(*MODEL, *BASICS, "keep=last", data=data, out=tmp_path / "last")
    with pytest.raises(UserError, match="trained on all of its train rows"):
        evaluate("knn", weights=last, data=data, split="val")
    best = finetune(*MODEL, *BASICS, "seed=3", data=data, out=tmp_path / "best")
    for setting in ("folds=2", "fractions=0.5"):
        with pytest.raises(UserError, match="rows for folds and fractions"):
            evaluate("knn", setting, weights=best, data=data, split="val")
    results = [evaluate("knn", f"seed={seed}", weights=best, data=data, split="val")[0] for seed in range(4)]
    assert all(result["confusion"] == results[3]["confusion"] for result in results)
