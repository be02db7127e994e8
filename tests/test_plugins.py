"""A method, a target and a reader, each one file outside the package, through the real commands."""

import json
import os

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from support import BASICS, MICRO, MODEL, ROOT, command, finish, icvit

from icvit import ShardDataset, pretrain
from icvit.cli.score_tables import tables
from icvit.commands.train import dry_run
from icvit.console import stdout
from icvit.errors import UserError
from icvit.runs.run import Run


@pytest.mark.slow
def test_a_toy_method_target_and_reader(tmp_path):
    def run(*words):
        paths = os.pathsep.join(filter(None, [str(ROOT / "tests/plugins"), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"ICVIT_PLUGINS": "toy_method,toy_target,toy_reader", "PYTHONPATH": paths}
        return icvit(*words, cwd=tmp_path, env=environment).stdout

    rng, images = np.random.default_rng(0), {}
    for number in range(60):  # the count is how bright the image is, and its top rows are brighter still
        level, split = number // 5 % 4, ("train", "train", "train", "val", "test")[number % 5]
        name = f"{split}/{level}/{number}.toy"
        images[name] = rng.poisson(100 * 2**level, (16, 16)) * (1 + (np.arange(16)[:, None] < 4))
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "images" / name).write_text(f"TOY{images[name].tolist()}")

    rows = [f"images/{name},{name.split('/')[0]},{name.split('/')[1]}" for name in images]
    (tmp_path / "counts.csv").write_text("\n".join(["path,split,spots", *rows]))  # with no label
    run("shards", "counts.csv", "--out", "shards", "--workers", "2")
    packed = ShardDataset(tmp_path / "shards")
    assert len(packed) == 60 and all(
        (s["image"][0].numpy() == images[s["id"].removeprefix("images/")]).all() for s in packed
    )

    training = [*BASICS, "steps=60", "--data", "shards"]
    run(
        "pretrain", "method=rotation", "turns=2", *MODEL, *training, "optimizer.lr=0.01", "workers=1", "--out", "turned"
    )
    assert Run(tmp_path / "turned").metrics()[-1]["right"] == 1

    run("finetune", "classifier.target=count", *training, "optimizer.lr=0.01", "--weights", "turned", "--out", "model")
    assert (
        json.loads(run("eval", "accuracy", "--weights", "model", "--data", "shards", "--json"))["negative_error"] > -0.5
    )
    assert "negative_error" in run("eval", "accuracy", "--weights", "model", "--data", "shards")
    run("export", "model", "--out", "export")
    run("embed", "--weights", "export", "--data", "shards", "--out", "table.parquet")
    table = pq.read_table(tmp_path / "table.parquet")
    assert abs(table["Metadata_prediction_spots"].to_numpy() - np.array(table["Metadata_spots"], float)).mean() < 0.5


def test_an_unknown_method_is_refused_with_those_of_its_command(data, tmp_path):
    (tmp_path / "mine.yaml").write_text("pretrain: {method: supervised}")
    with pytest.raises(UserError, match=r"method=supervised is unknown\. Choose from: coding-rate, dino, distill,"):
        pretrain(*MICRO, str(tmp_path / "mine.yaml"), data=data, out=tmp_path / "run")


def test_the_best_weights_are_kept_however_low_a_targets_scores_are(data, tmp_path):
    objective = dry_run("finetune", *MODEL, *BASICS, data=data[0], out=tmp_path).build(torch.device("cpu")).objective
    assert [objective.keep_if_best(score, levels=True) for score in (-40, -50, -3)] == [True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("from icvit.packing.readers.base import Reader\nclass Mine(Reader): name = 'npy'", "both define 'npy'"),
        ("from os import nothing", "names the module mine, which cannot be imported"),
    ],
)
def test_a_faulty_plugin_is_named_and_the_images_are_not_blamed(tmp_path, code, message):
    (tmp_path / "mine.py").write_text(code)
    np.save(tmp_path / "a.npy", np.eye(4))
    (tmp_path / "list.csv").write_text("path\na.npy")
    done = finish(
        command("shards", "list.csv", "--out", "set"), cwd=tmp_path, env=os.environ | {"ICVIT_PLUGINS": "mine"}
    )
    assert done.returncode == 2 and message in done.stderr and "a.npy" not in done.stderr


def test_a_targets_scores_are_shown_beside_a_classifiers():
    shared = {"protocol": "accuracy", "split": "test", "source": "cells", "channels": ["dna"], "samples": 4}
    own = shared | {"weights": "a", "source": "spots", "measure": "fit", "fit": -1.25, "sampled": False}
    own |= {"by_size": [{"size": 1, "count": 1, "mean": -2.5, "std": 0}], "drop_loss": {}}
    with stdout.capture() as shown:
        stdout.print(*tables("accuracy", [own, shared | {"weights": "b", "accuracy": 0.75, "interval": None}]))
    assert all(text in shown.get() for text in ("-1.25", "-2.5", "75.0%"))
