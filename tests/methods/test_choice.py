"""Which method `tiny` means."""

import json
import shlex

import pytest
import yaml
from support import BASICS, MODEL, assert_same_tensors, final_tensors

from icvit.commands.train import open_run, pretrain
from icvit.errors import UserError
from icvit.runs.run import Run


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
    [("crops.local_cuont=3", "Did you mean crops.local_count"), ("method=simdino head.freeze=0", "no prototypes")],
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
