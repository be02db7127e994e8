import numpy as np
import pytest
import textbook
import torch
from support import ROOT

from icvit.methods.dino import prototypes as losses
from icvit.methods.dino.koleo import koleo
from icvit.methods.dino.prototypes import Targets, cross_entropy, mean_logits, sinkhorn_bias

ORACLE = {name: torch.from_numpy(value) for name, value in np.load(ROOT / "tests/oracles/dinov2_losses.npz").items()}
IDENTITY = torch.eye(24)  # as prototypes, so that features are logits


@pytest.fixture(params=[2**23, 100], ids=["whole", "chunked"], autouse=True)
def chunk_size(request, monkeypatch):
    monkeypatch.setitem(losses.CHUNK_LOGITS, "cpu", request.param)


def assert_matches(actual, name):
    torch.testing.assert_close(actual, ORACLE[name].reshape(actual.shape).to(actual.dtype), rtol=0, atol=1e-5)


def targets(mode, teacher, valid, centre):
    if mode == "centering":
        return Targets(teacher / 0.07, IDENTITY, -centre / 0.07)
    bias = sinkhorn_bias(teacher.flatten(0, 1) / 0.07, valid.repeat_interleave(teacher.shape[1]), IDENTITY)
    return Targets(teacher / 0.07, IDENTITY, bias)


@pytest.mark.parametrize("mode", ["centering", "sinkhorn"])
def test_cls_loss_and_gradient_match_dinov2(mode):
    student, teacher = ORACLE["student_cls"].clone().requires_grad_(), ORACLE["teacher_cls"].transpose(0, 1)
    goal = targets(mode, teacher, torch.ones(5, dtype=torch.bool), ORACLE["cls_center"])
    loss = cross_entropy(student.transpose(0, 1) / 0.1, IDENTITY, goal, 1 - torch.eye(5, 2), torch.full((5,), 1 / 40))
    loss.backward()
    assert_matches(loss, f"{mode}_cls_loss")
    assert_matches(student.grad, f"{mode}_student_cls_grad")


@pytest.mark.parametrize("mode", ["centering", "sinkhorn"])
def test_patch_loss_and_gradient_match_dinov2_with_unmasked_rows_as_padding(mode):
    student, mask = ORACLE["student_patch"].clone().requires_grad_(), ORACLE["mask"]
    weights = (mask / mask.sum(-1, keepdim=True).clamp(min=1) / 10).flatten()
    goal = targets(mode, ORACLE["teacher_patch"].reshape(-1, 1, 24), mask.flatten(), ORACLE["patch_center"])
    loss = cross_entropy(student.reshape(-1, 1, 24) / 0.1, IDENTITY, goal, torch.ones(1, 1), weights)
    loss.backward()
    assert_matches(loss, f"{mode}_patch_loss")
    assert_matches(student.grad, f"{mode}_student_patch_grad")


def test_centres_match_dinov2():
    for kind, valid in (("cls", torch.ones(10, dtype=torch.bool)), ("patch", ORACLE["mask"].flatten())):
        mean = mean_logits(ORACLE[f"teacher_{kind}"].reshape(-1, 24), valid, IDENTITY)
        assert_matches(0.9 * ORACLE[f"{kind}_center"] + 0.1 * mean, f"next_{kind}_center")


def test_koleo_matches_dinov2():
    assert_matches(koleo(ORACLE["backbone_cls"]), "koleo")


def test_koleo_stays_finite_on_blank_and_duplicate_features():
    features = torch.tensor([[1.0, 2], [1, 2], [0, 0], [0, 0]], dtype=torch.bfloat16, requires_grad=True)
    loss = koleo(features)
    loss.backward()
    assert loss.isfinite() and features.grad.isfinite().all()


def test_sinkhorn_survives_logits_whose_exponential_overflows():
    logits = torch.randn(7, 24) * 100
    goal = Targets(logits[:, None], IDENTITY, sinkhorn_bias(logits, torch.ones(7, dtype=torch.bool), IDENTITY))
    torch.testing.assert_close(
        goal.probabilities()[:, 0], textbook.sinkhorn(logits.double()).float(), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("mode", ["centering", "sinkhorn"])
def test_a_batch_with_no_masked_patch_adds_nothing(mode):
    student, nothing = torch.randn(4, 1, 24, requires_grad=True), torch.zeros(4)
    goal = targets(mode, torch.randn(4, 1, 24), nothing.bool(), torch.zeros(24))
    loss = cross_entropy(student, IDENTITY, goal, torch.ones(1, 1), nothing)
    loss.backward()
    assert loss == 0 and not student.grad.any()
