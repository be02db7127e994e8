import pytest
import torch
from support import BASICS, MICRO, final_tensors

from icvit import export, finetune, pretrain
from icvit.commands.train import dry_run
from icvit.weights.store import load_weights

CPU = torch.device("cpu")


@pytest.mark.parametrize("settings", ["keep=last", "dcvit"])
def test_the_merged_export_gives_the_adapted_models_logits(data, pretrained, tmp_path, settings):
    words = [*BASICS, settings, "lora.rank=2", "optimizer.lr=0.02", "steps=6", "eval_every=6"]
    arguments = {"weights": pretrained, "data": data[0], "out": tmp_path / "run"}
    run = finetune(*words, **arguments)
    method = dry_run("finetune", *words, **arguments).build(CPU)
    adapted, start = method.objective.model, load_weights(pretrained).tensors
    adapted.load_state_dict(final_tensors(run, f"task.{method.weights_prefix}"))
    merged = load_weights(export(run, out=tmp_path / "export")).model()

    inputs = torch.randn(4, 3, 16, 16), torch.arange(3), 0, torch.randn(4, 3, 4)
    torch.testing.assert_close(merged(*inputs)[1], adapted(*inputs)[1])
    for name, tensor in merged.backbone.state_dict().items():
        if name.startswith("blocks.") and tensor.ndim == 2:
            assert torch.linalg.matrix_rank(tensor - start[name], atol=1e-5) == 2
        elif name in start:
            assert torch.equal(tensor, start[name])


@pytest.mark.slow
def test_rank_8_trains_under_5_percent_of_a_vit_s(data, tmp_path):
    start = pretrain(
        *MICRO[1:],
        "vit-s16",
        "model.image_size=32",
        "crops.local_size=16",
        "steps=0",
        "eval_every=0",
        data=data[0],
        out=tmp_path / "start",
    )
    model = (
        dry_run("finetune", "dcvit", "lora.rank=8", weights=start, data=data[0], out=tmp_path / "run")
        .build(CPU)
        .objective.model
    )
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    assert 12 * 8 * 16 * 384 < trained < 0.05 * 21.5e6
