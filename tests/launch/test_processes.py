"""The number of processes and workers, and how the model is spread over them, change nothing."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cluster_support import FINETUNE, PRETRAIN, data_options, losses
from support import assert_same_tensors, final_tensors

from icvit.cli import program
from icvit.commands.train import finetune
from icvit.errors import UserError
from icvit.runs.run import Run
from icvit.weights.store import load_weights

pytestmark = pytest.mark.slow

SHORT = ["precision=fp64", "steps=6", "batch_size=16", "group_size=4", "eval_every=3", "checkpoint_every=4"]
SHORT += ["drop_path=0.3", "optimizer.lr=0.003"]
# name: (command, how many of the sources). Each source has one train shard, which so serves both processes.
RECIPES = {
    "sinkhorn": (["pretrain", *PRETRAIN, *SHORT], 3),
    "centres": (["pretrain", *PRETRAIN, *SHORT, "loss.targets=centering", "optimizer.kind=muon"], 1),
    "mixed": (["finetune", *FINETUNE, "dichavit", *SHORT], 3),
    "masked": (["finetune", *FINETUNE, "chamaevit", *SHORT], 1),
}
WAYS = {
    "ddp": ["workers=2"],
    "ddp-accumulated": ["accumulate=2", "recompute=true"],
    "fsdp": ["parallel=fsdp"],
    "fsdp-accumulated": ["parallel=fsdp", "accumulate=2", "recompute=true"],
}
CASES = [(recipe, way) for recipe in RECIPES for way in WAYS if not (recipe == "mixed" and "fsdp" in way)]


def words(recipe, data, out, *settings):
    command, count = RECIPES[recipe]
    return [*command, *settings, *data_options(data[:count]), "--out", str(out)]


def run_here(words):
    program.main(words, "icvit", standalone_mode=False)


def cut_back(run, copy):
    """The run as it was after its checkpoint at step 4."""
    Run(shutil.copytree(run, copy)).checkpoints()[-1].unlink()
    return copy


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    commands = [words(recipe, data, folder / f"{recipe}-{way}", *WAYS[way]) for recipe, way in CASES]
    for recipe in RECIPES:
        run_here(words(recipe, data, folder / recipe))
    for recipe in ("centres", "masked"):
        commands.append(words(recipe, data, cut_back(folder / recipe, folder / f"{recipe}-grown"), "parallel=fsdp"))
    for way in ("ddp", "fsdp"):
        commands.append(
            words("sinkhorn", data, folder / f"fp16-{way}", "precision=fp16", "steps=24", f"parallel={way}")
        )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    script = Path(__file__).with_name("many_runs.py")
    with (folder / "log").open("w") as log:
        subprocess.run([*torchrun, script, json.dumps(commands)], stderr=log, timeout=900, check=True)
    assert (folder / "log").read_text().count("Running on 2 x cpu") == len(commands)
    return folder


@pytest.mark.parametrize(("recipe", "way"), CASES)
def test_two_processes_reach_the_weights_of_one(runs, recipe, way):
    assert_same_tensors(final_tensors(runs / f"{recipe}-{way}"), final_tensors(runs / recipe), 1e-9)
    assert losses(runs / f"{recipe}-{way}") == pytest.approx(losses(runs / recipe), abs=1e-9)
    scores = [Run(run).metrics()[-1] for run in (runs / f"{recipe}-{way}", runs / recipe)]
    names = [name for name in scores[1] if name.startswith(("knn/", "val_"))]
    assert names and all(scores[0][name] == scores[1][name] for name in names)


def test_the_compared_weights_have_moved_far_more_than_the_tolerance(runs, data, tmp_path):
    run_here(words("sinkhorn", data, tmp_path, "steps=0"))
    before, after = (final_tensors(run, "task.student.backbone.blocks.") for run in (tmp_path, runs / "sinkhorn"))
    assert all((after[name] - before[name]).abs().max() > 1e-6 for name in before if name.endswith("weight"))


@pytest.mark.parametrize(("recipe", "way"), [("sinkhorn", "ddp"), ("centres", "fsdp"), ("masked", "fsdp")])
def test_a_run_saved_on_two_processes_resumes_on_one(runs, data, tmp_path, recipe, way):
    run_here(words(recipe, data, cut_back(runs / f"{recipe}-{way}", tmp_path / "run")))
    assert_same_tensors(final_tensors(tmp_path / "run"), final_tensors(runs / recipe), 1e-9)
    assert load_weights(runs / f"{recipe}-{way}").model()


@pytest.mark.parametrize("recipe", ["centres", "masked"])
def test_a_run_saved_on_one_process_resumes_sharded_over_two(runs, recipe):
    assert_same_tensors(final_tensors(runs / f"{recipe}-grown"), final_tensors(runs / recipe), 1e-9)


def test_fp16_overflows_are_skipped_alike_by_replicas_and_shards(runs):
    ddp, fsdp = ([row["skipped"] for row in Run(runs / f"fp16-{way}").metrics()[1:]] for way in ("ddp", "fsdp"))
    assert ddp == fsdp and set(ddp) == {0, 1}  # a mean of one half would be a step that only one process took
    scales = [final_tensors(runs / f"fp16-{way}", "optimizer.scaler.")["scale"] for way in ("ddp", "fsdp")]
    assert scales[0] == scales[1] == torch.tensor(2.0 ** (16 - sum(ddp)))


def test_sharded_finetuning_on_several_sources_is_refused(data, tmp_path):
    with pytest.raises(UserError, match="parallel=fsdp finetunes on one source"):
        finetune(*FINETUNE, "parallel=fsdp", data=data, out=tmp_path)
