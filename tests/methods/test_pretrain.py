import shutil

import pytest
import torch
import yaml
from support import MICRO, assert_same_tensors, final_tensors, icvit, pack_stripes

from icvit.commands.train import pretrain
from icvit.errors import UserError
from icvit.runs.run import Run
from icvit.training.schedules import warmup_cosine
from icvit.weights.store import load_weights


@pytest.mark.slow
def test_a_run_says_what_it_will_do_and_how_it_goes(data, tmp_path):
    done = icvit("pretrain", *MICRO, "--data", data[0], "--data", data[1], "--out", tmp_path, "optimizer.lr=0.002")
    for words in (
        "4 steps at a global batch of 8",
        "rises to 0.002",
        "cells: 66.7%",
        "k-NN at step 4: cells",
        "(from ",
    ):
        assert words in done.stderr
    assert done.stdout == ""
    first, *rows = Run(tmp_path).metrics()
    assert first.keys() == {"step", "knn/cells", "knn/radar"} and [row["step"] for row in rows] == [1, 2, 3, 4]
    assert {"loss", "images_per_s", "data_wait", "teacher_entropy", "prototype_use", "feature_rank"} <= rows[0].keys()
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["group_size"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("settings", [["loss.targets=centering"], ["precision=fp16"]])
def test_a_resumed_run_equals_an_unbroken_one(data, tmp_path, settings):
    settings = [*MICRO, "steps=8", "checkpoint_every=5", *settings]
    whole = pretrain(*settings, data=data, out=tmp_path / "whole")
    broken = shutil.copytree(whole, tmp_path / "broken")
    Run(broken).checkpoints()[-1].unlink()
    pretrain(*settings, "log_every=1", "checkpoint_every=2", data=data, out=broken)
    assert_same_tensors(final_tensors(broken), final_tensors(whole))
    losses = [[(row["step"], row.get("loss")) for row in Run(run).metrics()] for run in (whole, broken)]
    assert losses[0] == losses[1]


def test_a_finished_run_is_left_alone_and_a_changed_command_is_refused(data, pretrained):
    stamps = {path: path.stat().st_mtime_ns for path in pretrained.glob("**/*.*") if not path.name.startswith(".")}
    pretrain(*MICRO, data=data, out=pretrained)
    pretrain(str(pretrained / "config.yaml"), data=data, out=pretrained)
    with pytest.raises(UserError, match="seed: 0 -> 1"):
        pretrain(*MICRO, "seed=1", data=data, out=pretrained)
    with pytest.raises(UserError, match="data: "):
        pretrain(*MICRO, data=data[:2], out=pretrained)
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}


def test_a_folder_of_other_files_is_not_taken_for_a_run(data, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="is not a run"):
        pretrain(*MICRO, data=data, out=tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_zero_steps_save_the_starting_weights(data, pretrained, tmp_path):
    fresh = pretrain(*MICRO, "steps=0", data=data, out=tmp_path / "fresh")
    assert not torch.equal(load_weights(fresh).tensors["pos_embed"], load_weights(pretrained).tensors["pos_embed"])
    continued = pretrain("tiny", "steps=0", "model.image_size=16", data=data, out=tmp_path / "more", weights=pretrained)
    assert_same_tensors(load_weights(continued).tensors, final_tensors(pretrained, "task.teacher.backbone."))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    ["channels.mode=hcs", "channels.mode=all", "channels.mode=fused", "dino-paper", "ibot-paper", "dinov2-paper"],
)
def test_ablations_and_published_recipes_train(data, tmp_path, settings):
    last = Run(pretrain(*MICRO, settings, data=data[:1], out=tmp_path)).metrics()[-1]
    assert last["step"] == 4 and last["skipped"] == 0 and 0 < last["loss"] < 20 and "knn/cells" in last


def test_a_run_that_diverges_stops_without_saving_bad_weights(data, tmp_path):
    with pytest.raises(UserError, match="not finite"):
        pretrain(*MICRO, "steps=30", "optimizer.lr=1e30", "checkpoint_every=1", "eval_every=0", data=data, out=tmp_path)
    assert all(tensor.isfinite().all() for tensor in final_tensors(tmp_path).values())


def test_the_learning_rate_rises_from_zero_and_then_follows_torchs_cosine():
    rates = [warmup_cosine(2.0, 0.1, step, 5, 25) for step in range(25)]
    assert rates[:5] == [0, 0.5, 1, 1.5, 2]
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, eta_min=0.1)
    for rate in rates[5:]:
        assert rate == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


@pytest.mark.slow
def test_a_mistake_exits_with_2_and_one_message(data, tmp_path):
    done = icvit("pretrain", "tiny", "--data", data[0], "--out", tmp_path / "run", "step=3", code=2)
    assert done.stderr.count("\n") == 1 and "Did you mean steps" in done.stderr and not (tmp_path / "run").exists()


def test_accumulation_may_change_on_resuming(data, tmp_path):
    run = pretrain(*MICRO, "accumulate=4", "checkpoint_every=2", data=data, out=tmp_path)
    Run(run).checkpoints()[-1].unlink()
    assert Run(pretrain(*MICRO, data=data, out=run)).last_step() == 4


def test_early_fusion_continues_only_on_the_same_channels(tmp_path):
    first, swapped = (
        pack_stripes(tmp_path / "".join(names), names, "uint8", (16, 16), 10).address
        for names in (["a", "b"], ["b", "a"])
    )
    fused = pretrain(*MICRO, "steps=0", "channels.mode=fused", data=first, out=tmp_path / "fused")
    with pytest.raises(UserError, match="fuses the channels a, b"):
        pretrain(*MICRO, "channels.mode=fused", data=swapped, weights=fused, out=tmp_path / "more")


def test_a_cut_off_row_of_metrics_is_passed_over_and_a_damaged_one_is_named(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"st')
    assert Run(tmp_path).metrics() == [{"step": 1}]
    (tmp_path / "metrics.jsonl").write_text('{"st\n{"step": 2}\n')
    with pytest.raises(UserError, match=r"metrics\.jsonl has a damaged line"):
        Run(tmp_path).metrics()
