import json
import os

import pytest
from support import MICRO, icvit

from icvit.commands.train import pretrain
from icvit.errors import UserError
from icvit.runs.run import Run
from icvit.training import sinks


def test_by_default_metrics_go_to_one_file(pretrained):
    written = {path.name for path in pretrained.iterdir() if path.is_dir()}
    assert "checkpoints" in written and not written & {"tensorboard", "wandb"}


def test_tensorboard_shows_the_rows_of_a_resumed_run_once(data, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = [*MICRO, "sinks=tensorboard", "checkpoint_every=2"]
    run = Run(pretrain(*settings, data=data[:1], out=tmp_path))
    run.checkpoints()[-1].unlink()
    pretrain(*settings, data=data[:1], out=tmp_path)
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("loss", "knn/cells"):
        rows = [(row["step"], pytest.approx(row[name])) for row in run.metrics() if name in row]
        assert rows and [(event.step, event.value) for event in board.Scalars(name)] == rows


@pytest.mark.slow
def test_wandb_gets_the_same_rows_offline(data, tmp_path):
    pytest.importorskip("wandb")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    run = Run(tmp_path / "run")
    icvit("pretrain", *MICRO, "sinks=wandb", "--data", data[0], "--out", run.folder, env=os.environ | offline)
    (journal,) = run.folder.glob(f"wandb/offline-run-*/run-{run.record()['id']}.wandb")
    # Its records hold each value as JSON text.
    assert all(json.dumps(row["loss"]).encode() in journal.read_bytes() for row in run.metrics()[1:])


def test_a_sink_that_is_not_installed_is_named_before_anything_is_written(data, tmp_path, monkeypatch):
    monkeypatch.setattr(sinks, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install wandb"):
        pretrain(*MICRO, "sinks=wandb", data=data, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
