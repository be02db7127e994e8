"""Which method `tiny` means."""

import json
import shlex

import pytest
import torch
import yaml
from support import BASICS, MODEL, assert_same_tensors, final_tensors

from icvit.commands.train import open_run, pretrain
from icvit.errors import UserError
from icvit.runs.run import Run
from icvit.runs.status import Status


@pytest.mark.parametrize(
    ("words", "method"),
    [
        ("", "dino"),
        ("tiny", "coding-rate"),
        ("tiny channels.mode=hcs augment.jitter=0 views.count=2", "coding-rate"),
        ("tiny method=lejepa", "lejepa"),
        ("tiny dinov2", "dino"),
        ("ibot tiny", "dino"),
        ("dino-paper tiny", "dino"),
        ("tiny crops.local_count=4", "dino"),
        ("tiny 'head={prototypes: 64}'", "dino"),
        ("tiny head_warmup=0", "dino"),
    ],
)
def test_tiny_takes_the_quickest_method_that_has_the_settings_given(words, method, data, tmp_path):
    request = open_run("pretrain", *shlex.split(words), data=data[0], out=tmp_path)
    assert request.method.name == request.config.method == method


def test_tiny_continues_weights_with_dinov2(data, pretrained, tmp_path):
    assert open_run("pretrain", "tiny", data=data[0], out=tmp_path, weights=pretrained).config.loss.koleo == 0.1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("crops.local_cuont=3", "Did you mean crops.local_count"),
        ("method=simdino head.freeze=0", "no prototypes"),
        ("teacher=runs/large", "does not take teacher. Give method=distill,"),
        ("ibot method=lejepa", "method=lejepa, which does not take loss.cls, .* method=dino or method=simdino"),
        ("method=dino views.count=2", "does not take views.count. Give method=coding-rate or method=lejepa"),
        ("loss.coding_rate=2", "Give method=simdino,"),
        ("accumulate=32", "batch_size / accumulate must be 2"),
    ],
)
def test_a_mistake_is_named_for_the_method_that_was_meant(words, message, data, tmp_path):
    with pytest.raises(UserError, match=message):
        open_run("pretrain", "tiny", *words.split(), data=data[0], out=tmp_path)


@pytest.mark.slow
def test_a_run_of_tiny_from_before_it_named_a_method_resumes_with_dinov2(data, tmp_path):
    words = ["tiny", *MODEL, *BASICS, "checkpoint_every=2"]
    run = Run(pretrain(*words, "method=dino", data=data[0], out=tmp_path))
    whole, record, config = final_tensors(tmp_path), run.record(), yaml.safe_load(run.config_file.read_text())
    del record["settings"]["method"], config["method"]
    run.record_file.write_text(json.dumps(record))
    run.config_file.write_text(yaml.safe_dump(config))
    run.checkpoints()[-1].unlink()
    assert_same_tensors(final_tensors(pretrain(*words, data=data[0], out=tmp_path)), whole)
    with pytest.raises(UserError, match="method: dino -> lejepa"):
        pretrain(*words, "method=lejepa", data=data[0], out=tmp_path)


def test_a_run_that_failed_before_its_first_checkpoint_does_not_decide_what_tiny_means(data, tmp_path):
    """Or `tiny` would train with DINOv2, and then refuse to resume that."""
    failed = open_run("pretrain", data=data[0], out=tmp_path)
    failed.create()
    Status(failed.run).record(UserError("Out of memory."))
    for _ in ("starts", "is repeated"):
        run = Run(pretrain("tiny", *MODEL, *BASICS, "steps=0", data=data[0], out=tmp_path))
        assert run.record()["settings"]["method"] == "coding-rate"


@pytest.mark.parametrize("method", ["method=coding-rate", "method=distill teacher=intensity"])
def test_a_method_that_never_blurs_says_so(method, data, tmp_path, capsys):
    for blur in ([], ["augment.blur_sigma=1,3"]):
        open_run("pretrain", *MODEL, *method.split(), *blur, data=data[0], out=tmp_path).build(torch.device("cpu"))
        assert ("blur_sigma has no effect" in capsys.readouterr().err) == bool(blur)


def test_simdinos_cost_counts_no_prototypes(data, tmp_path):
    method = open_run("pretrain", *MODEL, "method=simdino", data=data[0], out=tmp_path).build(torch.device("cpu"))
    head = method.objective.student.heads["cls"]
    assert method.config.head_weights() == sum(weight.numel() for weight in head.parameters() if weight.ndim == 2)
