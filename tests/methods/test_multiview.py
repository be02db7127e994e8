"""The objectives without a teacher, against plain versions of their formulas."""

import itertools

import numpy as np
import pytest
import torch
from scipy import integrate
from support import BASICS, MODEL, assert_same_tensors, final_tensors, pack_arrays

import icvit
from icvit.commands.train import open_run
from icvit.methods.multiview import losses
from icvit.methods.multiview.config import MultiViewConfig
from icvit.runs.run import Run

METHODS = ["method=coding-rate", "method=lejepa"]
SMALL = [*MODEL, *BASICS, "projector={hidden: 12, width: 6}", "views.count=3"]


@pytest.mark.parametrize(("count", "width"), [(4, 7), (7, 4)])
def test_the_coding_rate_loss_is_its_formula(count, width):
    embeddings = torch.randn(2, 3, count, width, dtype=torch.float64)
    unit = (embeddings / embeddings.norm(dim=-1, keepdim=True)).numpy()
    rates = [
        np.linalg.slogdet(np.eye(width) + width / (count * 0.5) * z.T @ z)[1] / 2 for z in unit.reshape(6, count, -1)
    ]
    cosines = [(unit[:, a] * unit[:, b]).sum(axis=-1) for a, b in itertools.combinations(range(3), 2)]
    expected = 1 - np.mean(cosines) - 0.3 * np.mean(rates) * (count + width) / (count * width)
    assert losses.coding_rate_loss(embeddings, 0.3)[0].item() == pytest.approx(expected)


def test_sigreg_is_the_epps_pulley_statistic():
    embeddings, directions = torch.randn(1, 1, 9, 4).double() * 0.6 + 0.2, torch.randn(1, 4, 3).double()

    def statistic(direction):
        values = embeddings[0, 0].numpy() @ direction / np.linalg.norm(direction)
        error = lambda t: abs(np.exp(1j * t * values).mean() - np.exp(-t * t / 2)) ** 2 * np.exp(-t * t / 2)  # noqa: E731
        return 9 * integrate.quad(error, -3, 3)[0]

    expected = np.mean([statistic(direction) for direction in directions[0].T.numpy()])
    assert losses.sigreg(embeddings, directions).item() == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(
    ("batch_size", "group_size"), [(32, 16), (128, 16), (34, 17), (38, 19), (21, 21), (8, 4), (2, 2)]
)
def test_the_regulariser_compares_enough_planes_at_any_batch_size(batch_size, group_size):
    assert MultiViewConfig(batch_size=batch_size).usual_group_size() == group_size


def test_the_views_of_a_strip_lie_all_along_it(tmp_path):
    strip = pack_arrays(tmp_path / "strip", [np.random.default_rng(0).random((1, 16, 320), np.float32)])
    request = open_run("pretrain", "tiny", *MODEL, data=strip.address, out=tmp_path / "run")
    lefts = request.build(torch.device("cpu")).batches(0)[0].views.boxes[..., 1]
    assert lefts.min() < 40 and lefts.max() > 260


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_views_come_to_agree_and_the_run_is_a_backbone(method, data, tmp_path):
    run = icvit.pretrain(method, *SMALL, "steps=60", "log_every=10", "eval_every=60", data=data, out=tmp_path / "run")
    first, *_, last = (row for row in Run(run).metrics() if "loss" in row)
    assert last["loss"] < first["loss"] and last["agreement_loss"] < first["agreement_loss"] and "knn/cells" in last
    assert 2 < last["feature_rank"] < 8
    assert icvit.evaluate("knn", "features.levels=false", weights=run, data=data[0])[0]["accuracy"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["coding-rate channels.mode=hcs", "lejepa", "simdino", "distill teacher={}"])
def test_micro_batches_and_a_resume_change_nothing(method, data, pretrained, tmp_path):
    words = f"method={method.format(pretrained)}".split()

    def train(out, *settings):
        fixed = ["precision=fp64", "group_size=4", "drop_path=0.2", "checkpoint_every=2", "eval_every=0"]
        return icvit.pretrain(*words, *MODEL, *BASICS, *fixed, *settings, data=data, out=tmp_path / out)

    whole = final_tensors(run := train("whole"))
    assert_same_tensors(final_tensors(train("split", "accumulate=2")), whole, 1e-9)
    Run(run).checkpoints()[-1].unlink()
    assert_same_tensors(final_tensors(train("whole")), whole)
