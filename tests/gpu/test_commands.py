"""Whole commands on the GPU. A step that makes the host wait cannot be captured, which they would report."""

import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from support import BASICS, MICRO, MODEL, PRETENDING, final_tensors, icvit, needs_gpu

from icvit import embed, evaluate, finetune, load, pretrain
from icvit.cli import program
from icvit.commands import demo
from icvit.runs.run import Run
from icvit.training.cuda_graphs import CapturedStep

pytestmark = needs_gpu
FALLBACK = "Going on without it"
RECIPES = [
    *(
        f"{recipe} {encoder}"
        for recipe in ("channelvit", "chadavit", "dichavit", "chamaevit")
        for encoder in ("", "dcvit")
    ),
    *("early-fusion", "depthwise", "template-mixing", "hypernet"),
]


@pytest.fixture
def replays(monkeypatch, capsys):
    calls, replay = [], CapturedStep.__call__
    monkeypatch.setattr(CapturedStep, "__call__", lambda *arguments: calls.append(1) or replay(*arguments))
    yield calls
    assert FALLBACK not in capsys.readouterr().err


def losses(run):
    return [row["loss"] for row in Run(run).metrics() if "loss" in row]


def test_the_demos_chain_on_cuda(tmp_path, monkeypatch, replays):
    monkeypatch.setattr(demo, "IMAGES", 60)
    for words in demo.demo_commands(tmp_path):
        short = ["steps=4", "batch_size=8", "model.depth=2", "workers=1"] if words[0] == "pretrain" else []
        program.main([*words, *short], "icvit", standalone_mode=False)
    assert len(replays) == 4  # one is the check
    assert (tmp_path / demo.REPORT).exists() and (tmp_path / "export" / "model.safetensors").exists()


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_finetuning_recipe_on_cuda(data, pretrained, tmp_path, replays, recipe):
    settings = [*recipe.split(), *BASICS, "steps=8", "eval_every=8", "precision=auto"]
    run = finetune(*settings, weights=pretrained, data=data[1], out=tmp_path)
    assert replays and np.isfinite(losses(run)).all()
    assert 0 <= evaluate("accuracy", weights=run, data=data[1], split="val")[0]["accuracy"] <= 1


@pytest.mark.parametrize("recipe", ["", "dcvit"])
def test_compiled_cuda_embedding_gives_the_cpus_features(data, pretrained, tmp_path, capsys, recipe):
    weights = (
        finetune(recipe, *BASICS, weights=pretrained, data=data[0], out=tmp_path / "run") if recipe else pretrained
    )
    options = ["--weights", weights, "--data", data[0], "--out", tmp_path / "cpu.parquet"]
    icvit("embed", "precision=fp32", *options, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    embed("compile=true", "workers=1", weights=weights, data=data[0], out=tmp_path / "gpu.parquet")
    expected, actual = (
        np.array([table[name] for name in table.column_names if not name.startswith("Metadata_")])
        for table in map(pq.read_table, (tmp_path / "cpu.parquet", tmp_path / "gpu.parquet"))
    )
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)
    assert FALLBACK not in capsys.readouterr().err


def test_cuda_embedding_goes_on_without_kernels_that_fail(sources, pretrained, monkeypatch, capsys):
    images = [sources[0].read(0, slot, [0, 1, 2]) for slot in range(4)]
    expected = load(pretrained, "compile=false", source="cells").to("cuda").embed(images)
    monkeypatch.setattr("icvit.models.fused_layers.linear_gelu", None)
    model = load(pretrained, "compile=true", "batch_size=2", source="cells").to("cuda")
    np.testing.assert_array_equal(model.embed(images).round(1), expected.round(1))
    assert capsys.readouterr().err.count(FALLBACK) == 1


@pytest.mark.parametrize("command", [pretrain, finetune])
def test_a_compiled_cuda_run_resumes(data, tmp_path, replays, command):
    """On a real GPU within rounding, as it adds up gradients in no fixed order."""
    settings = [*(MICRO if command is pretrain else [*MODEL, *BASICS, "dcvit"]), "steps=8", "checkpoint_every=4"]
    settings += ["compile=true", "precision=auto", "workers=2", "eval_every=8"]
    whole = command(*settings, data=data[1], out=tmp_path / "whole")
    resumed = shutil.copytree(whole, tmp_path / "resumed")
    Run(resumed).checkpoint_of(8).unlink()
    assert Run(resumed).last_step() == 4
    command(*settings, data=data[1], out=resumed)
    tensors = (final_tensors(run, "task.") for run in (resumed, whole))
    torch.testing.assert_close(*tensors, rtol=0, atol=0 if PRETENDING else 1e-2)
    assert replays


@pytest.mark.skipif(not PRETENDING and torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each process")
@pytest.mark.parametrize(
    "words",
    [["pretrain", *MICRO], ["finetune", *MODEL, *BASICS, "chamaevit", "batch_size=4"]],
    ids=["pretrain", "finetune"],
)
def test_two_cuda_processes_with_graphs_take_the_steps_of_one_cpu(data, tmp_path, words):
    """In finetuning the two have different sources, so one replays a graph while the other cannot."""
    words = [*words, "precision=fp64", "steps=20", "eval_every=20", "--data", data[0], "--data", data[1], "--out"]
    done = icvit(*words, tmp_path / "gpu", processes=2)
    icvit(*words, tmp_path / "cpu", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert "Running on 2 x cuda" in done.stderr and FALLBACK not in done.stderr
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=1e-5)
