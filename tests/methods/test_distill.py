"""`method=distill`."""

import shutil

import pytest
import textbook
import torch
import torch.nn.functional as F
from support import BASICS, MICRO, MODEL

import icvit
from icvit.commands.train import dry_run, open_run
from icvit.data.augment.views import render
from icvit.errors import UserError
from icvit.runs.run import Run
from icvit.weights.store import load_weights

SMALL = ["method=distill", *MODEL, *BASICS]


@pytest.mark.parametrize("size", [8, 16, 32])
def test_the_loss_is_the_error_in_the_teachers_standardised_patch_features(size, data, pretrained, tmp_path):
    words = [*SMALL, f"teacher={pretrained},input.size={size}", "precision=fp64", "model.width=12"]
    method = open_run("pretrain", *words, data=data, out=tmp_path).build(torch.device("cpu"))
    objective, (batch,) = method.objective.double(), method.batches(0)
    teacher, weights, side = load_weights(pretrained), objective.state_dict(), min(4, size // 4)

    def grid(tensors, config, size):
        crops = render(batch.planes.double(), batch.views, size)[:, 0]
        tokens = torch.stack([textbook.vit(tensors, config, crop)[1:] for crop in crops])
        return F.avg_pool2d(tokens.mT.unflatten(2, (size // 4, -1)), size // 4 // side).flatten(2).mT

    taught = grid({name: t.double() for name, t in teacher.tensors.items()}, teacher.description.backbone, size)
    rows = [part.flatten(0, 1) for part in taught.split(4)]
    scores = torch.cat([(part - part.mean(0)) / (part.var(0, correction=0) + 1e-5).sqrt() for part in rows])
    predicted = textbook.linear(weights, "predict", grid(textbook.under(weights, "backbone."), method.config.model, 16))
    torch.testing.assert_close(objective(batch)[0], (predicted.flatten(0, 1) - scores).square().mean())


@pytest.mark.slow
def test_a_student_learns_and_stands_without_its_teacher(data, tmp_path):
    teacher = icvit.pretrain(*MICRO, "data.normalize=dataset", data=data, out=tmp_path / "teacher")
    run = icvit.pretrain(*SMALL, f"teacher={teacher}", "steps=80", "log_every=10", data=data, out=tmp_path / "run")
    shutil.rmtree(teacher)
    first, *_, last = (row["loss"] for row in Run(run).metrics() if "loss" in row)
    assert last < 0.7 * first and load_weights(run).description.normalize == "dataset"
    assert icvit.evaluate("knn", weights=run, data=data[0])[0]["accuracy"] == 1


@pytest.mark.slow
def test_a_run_does_not_resume_under_another_teacher(data, pretrained, tmp_path):
    teacher = shutil.copytree(pretrained, tmp_path / "teacher")
    words = [*SMALL, f"teacher={teacher}", "checkpoint_every=2"]
    Run(icvit.pretrain(*words, data=data, out=tmp_path / "run")).checkpoints()[-1].unlink()
    shutil.rmtree(teacher)
    icvit.pretrain(*MICRO, "steps=0", data=data, out=teacher)
    with pytest.raises(UserError, match="has changed since this run started"):
        icvit.pretrain(*words, data=data, out=tmp_path / "run")


@pytest.mark.slow
def test_a_finetuned_teacher_passes_on_which_labels_it_has_learned(data, tmp_path):
    teacher = icvit.finetune(*MODEL, *BASICS, "steps=1", data=data[0], out=tmp_path / "teacher")
    run = icvit.pretrain(*SMALL, f"teacher={teacher}", "steps=1", data=data[1], out=tmp_path / "run")
    assert load_weights(run).memory.digests.tolist() == load_weights(teacher).memory.digests.tolist()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "needs a teacher"),
        ("teacher=nowhere", "nowhere does not exist"),
        ("teacher=intensity,stats=data", "Remove stats=data"),
        ("teacher=intensity,model.depth=2", "Remove model.depth=2"),
        ("teacher=intensity,input.size=64", "always runs at 32 px"),
        ("teacher=intensity batch_size=1 model.image_size=4", "nothing to learn"),
        ("teacher=intensity channels.count=2", "single channels"),
    ],
)
def test_mistakes_are_named(words, message, data, tmp_path):
    with pytest.raises(UserError, match=message):
        dry_run("pretrain", *SMALL, *words.split(), data=data, out=tmp_path)


def test_a_launch_needs_no_gpu_to_check_a_gpus_attention_kernel(data, pretrained, tmp_path):
    request = dry_run("pretrain", *SMALL, f"teacher={pretrained}", "attention=xformers", data=data, out=tmp_path)
    assert request.config.attention == "xformers"


@pytest.mark.parametrize(("word", "scaling"), [("adapt=false", "dataset"), ("data.normalize=levels", "levels")])
def test_a_teacher_gets_its_own_scaling_or_the_user_is_told(word, scaling, data, tmp_path, capsys):
    teacher = icvit.pretrain(*MICRO, "steps=0", "eval_every=0", "data.normalize=dataset", data=data, out=tmp_path / "t")
    request = open_run("pretrain", *SMALL, f"teacher={teacher}", word, data=data, out=tmp_path / "run")
    assert request.build(torch.device("cpu")).config.data.normalize == scaling
    assert ("was trained with data.normalize=dataset" in capsys.readouterr().err) == (scaling != "dataset")


def test_the_cost_of_a_step_counts_the_teacher(data, pretrained, tmp_path):
    method = open_run("pretrain", *SMALL, f"teacher={pretrained}", data=data, out=tmp_path).build(torch.device("cpu"))
    assert method.flop_per_image == (3 + 1) * method.config.model.flop(17)  # the two are of one size
