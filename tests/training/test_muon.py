import pytest
import torch

from icvit.training.muon import Muon


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9 on")
def test_the_update_is_torchs_and_a_skipped_step_leaves_no_trace():
    ours = [torch.randn(shape) for shape in [(24, 8), (8, 24), (24, 8)]]
    theirs, start = [weight.clone() for weight in ours], [weight.clone() for weight in ours]
    muon = Muon([{"params": ours, "lr": 0.1}], torch.bfloat16)
    reference = torch.optim.Muon(theirs, lr=0.1, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for weight, twin in zip(ours, theirs, strict=True):
            weight.grad = twin.grad = torch.randn_like(weight)
        muon.step_if(torch.tensor(True))
        reference.step()
        for weight in ours:
            weight.grad = torch.full_like(weight, torch.nan)
        muon.step_if(torch.tensor(False))
    for weight, twin, first in zip(ours, theirs, start, strict=True):
        assert (weight - twin).norm() < 0.02 * (twin - first).norm()  # both orthogonalise in bf16
