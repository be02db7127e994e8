import argparse
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from omegaconf import OmegaConf
from safetensors.torch import save_file
from support import BASICS, MICRO, REAL_DATA, assert_same_tensors, final_tensors, needs_real_data

import icvit
from icvit.commands.train import dry_run
from icvit.errors import UserError
from icvit.weights.store import load_weights

SHAPE = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 4, "image_size": 20}


@pytest.fixture(scope="module")
def dinov2_small():
    try:
        return load_weights("hf:facebook/dinov2-small")
    except UserError as error:
        if "Could not fetch" in str(error):
            pytest.skip(f"the Hugging Face Hub is out of reach: {error}")
        raise


@torch.no_grad()
def gap(ours, theirs, height, width):
    """The largest difference over all tokens, where they see our grey image in all three colours."""
    grey = torch.randn(2, 1, height, width)
    return float((ours(grey)[:, 0] - theirs(grey.expand(-1, 3, -1, -1))).abs().max())


@pytest.mark.slow
@pytest.mark.parametrize("size", [224, 70])
def test_the_real_dinov2_small_matches_transformers_on_grey_images(dinov2_small, size):
    theirs = transformers.AutoModel.from_pretrained("facebook/dinov2-small").double()
    found = gap(dinov2_small.model(), lambda images: theirs(images.double()).last_hidden_state, size, size)
    print(f"largest difference at {size} px: {found:.1e}")
    assert found < 1e-4


@pytest.mark.slow
@needs_real_data
def test_the_real_dinov2_small_scores_as_it_does_elsewhere(dinov2_small):
    settings = ["input.size=70", "features.mean_patch=false"]
    (result,) = icvit.evaluate("knn", *settings, weights=[dinov2_small.address], data=[REAL_DATA / "yeast"])
    assert result["accuracy"] == pytest.approx(0.383, abs=0.03)  # from the data's README


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Dinov2Model", {"use_swiglu_ffn": True, "qkv_bias": False}),
        ("Dinov2WithRegistersModel", {"num_register_tokens": 2}),
        ("ViTForImageClassification", {"intermediate_size": 48}),
        ("ViTModel", {"intermediate_size": 96}),
    ],
)
def test_transformers_folders_match_at_any_size(kind, settings, scramble, tmp_path):
    model = getattr(transformers, kind)
    saved = scramble(model(model.config_class(**SHAPE, **settings)))
    saved.save_pretrained(tmp_path)
    ours, options = load_weights(tmp_path).model(), {"interpolate_pos_encoding": True} if "ViT" in kind else {}
    for size in ((20, 20), (12, 12), (16, 32)):
        assert gap(ours, lambda images: saved.base_model(images, **options).last_hidden_state, *size) < 1e-4


@pytest.fixture
def dino(scramble, tmp_path):
    """timm's ViT names its tensors as DINO does."""
    (tmp_path / "config.json").write_text('{"num_heads": 2}')
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 128, "depth": 2, "num_heads": 2, "num_classes": 0}
    return scramble(timm.models.VisionTransformer(**shape)).double()


def under(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def training_file(backbone):
    """Beside the teacher: another student, and settings and a rate that are not plain types."""
    head = {"head.mlp.0.weight": torch.zeros(3, 3)}
    student = under("module.backbone.", {name: tensor + 1 for name, tensor in backbone.items()})
    extras = {"args": argparse.Namespace(out=Path("x")), "optimizer": {"param_groups": [{"lr": np.float64(0.1)}]}}
    return {"student": student, "teacher": under("backbone.", backbone) | head, **extras}


def chunked(backbone):
    names = {name: name.replace("blocks.0.", "blocks.0.0.").replace("blocks.1.", "blocks.1.1.") for name in backbone}
    return {"teacher": {f"backbone.{names[name]}": tensor for name, tensor in backbone.items()}}


def channel_vit(backbone, name, shape):
    """Three channel embeddings, whose mean is taken out of the bias."""
    table, kernel = torch.randn(3, 128).double(), backbone["patch_embed.proj.weight"].sum(dim=1)[:, None, None]
    bias = backbone["patch_embed.proj.bias"] - table.mean(dim=0)
    return backbone | {"patch_embed.proj.weight": kernel, "patch_embed.proj.bias": bias, name: shape(table)}


def lightning(backbone):
    tensors = under("backbone.", channel_vit(backbone, "patch_embed.channel_embed.weight", lambda table: table))
    settings = OmegaConf.create({"model": {"layers": [1, 2], "name": "vit"}})
    return {"state_dict": tensors | {"classifier.weight": torch.zeros(2, 128)}, "hyper_parameters": settings}


LAYOUTS = {
    "DINO hub": lambda backbone: backbone,
    "DINO training": training_file,
    "DINOv2 training": chunked,
    "iBOT export": lambda b: {"state_dict": b | {"masked_embed": torch.ones(1, 128), "head.x": torch.ones(1)}},
    "IC-ViT finetuned": lightning,
    "ChannelViT hub": lambda b: channel_vit(b, "patch_embed.channel_embed", lambda t: t.T[None, ..., None, None]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_checkpoint_layouts_give_their_backbone(layout, dino, tmp_path):
    torch.save(LAYOUTS[layout](dino.state_dict()), tmp_path / "model.pth")
    loaded = load_weights(tmp_path / "model.pth")
    assert gap(loaded.model(), lambda images: dino.forward_features(images.double()), 16, 16) < 1e-3
    assert loaded.description.backbone.position_resize == "offset"
    assert icvit.inspect(tmp_path / "model.pth")["kind"] == "weights"


def test_safetensors_and_files_of_old_torch_hold_the_same(dino, tmp_path):
    save_file(dino.state_dict(), tmp_path / "a.safetensors")
    old = {"teacher": dino.state_dict(), "args": argparse.Namespace(lr=1)}
    torch.save(old, tmp_path / "b.pth", _use_new_zipfile_serialization=False)
    assert_same_tensors(*(load_weights(tmp_path / name).tensors for name in ("a.safetensors", "b.pth")))


def bare_file(path, width, heads, **more):
    shape = {"img_size": 8, "patch_size": 4, "embed_dim": width, "num_heads": heads, "mlp_ratio": 1, "num_classes": 0}
    model = timm.models.VisionTransformer(**shape).eval()
    torch.save(model.state_dict() | more, path)
    return model


def test_heads_are_read_or_asked_for_and_never_guessed(data, tmp_path):
    theirs = bare_file(file := tmp_path / "moco.pth", 384, 12)
    with pytest.raises(UserError, match=r"num_heads.*moco\.json"):
        load_weights(file)
    with pytest.raises(UserError, match="how many attention heads"):  # a preset's are those of its own model
        icvit.pretrain("tiny", "steps=0", weights=file, data=data[:1], out=tmp_path / "run")
    assert (
        dry_run("pretrain", "model.heads=12", weights=file, data=data[:1], out=tmp_path / "run").config.model.heads
        == 12
    )
    (tmp_path / "config.json").write_text('{"model_args": {"embed_dim": 384, "num_heads": 12}}')
    assert gap(load_weights(file).model(), theirs.forward_features, 8, 8) < 1e-3


@pytest.mark.parametrize(
    ("name", "width", "more"),
    [
        ("any.pth", 192, {}),
        ("dino_deitsmall16_pretrain.pth", 384, {}),
        ("any.pth", 384, {"masked_embed": torch.ones(384)}),
    ],
)
def test_a_known_architecture_needs_no_config(name, width, more, tmp_path):
    bare_file(tmp_path / name, width, width // 64, **more)
    assert load_weights(tmp_path / name).description.backbone.heads == width // 64


class WritesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copy, (__file__, str(self.path))


def test_code_in_a_checkpoint_never_runs(dino, tmp_path):
    content = {"teacher": dino.state_dict(), "args": WritesAFile(tmp_path / "ran")}
    torch.save(content, tmp_path / "zipped.pth")
    assert load_weights(tmp_path / "zipped.pth").description.backbone.depth == 2
    (tmp_path / "plain.pth").write_bytes(pickle.dumps(content, protocol=2))
    with pytest.raises(UserError, match="without running code"):
        load_weights(tmp_path / "plain.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b | {"blocks.0.attn.q_norm.weight": torch.ones(3)}, "q_norm.weight: the model has no place"),
        (lambda b: {name: t for name, t in b.items() if name != "norm.bias"}, "norm.bias: missing"),
        (lambda b: b | {"patch_embed.proj.weight": torch.ones(128, 5, 4, 4)}, "Only grey and RGB"),
        (lambda b: b | {"pos_embed": torch.ones(1, 16, 128)}, "no square grid"),
        (lambda b: {"conv1.weight": torch.ones(3)}, "0 tensors named cls_token"),
        (lambda b: torch.nn.Linear(2, 2), "state_dict|damaged"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_the_cause(change, message, dino, tmp_path):
    torch.save(change(dino.state_dict()), tmp_path / "model.pth")
    with pytest.raises(UserError, match=message):
        load_weights(tmp_path / "model.pth")


def test_other_architectures_and_bad_names_are_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "resnet"}))
    with pytest.raises(UserError, match="model_type resnet"):
        load_weights(tmp_path)
    with pytest.raises(UserError, match="Could not fetch hf:not a name"):
        load_weights("hf:not a name")


def test_a_stock_model_can_be_scored_pretrained_further_and_finetuned(scramble, data, tmp_path):
    scramble(transformers.Dinov2Model(transformers.Dinov2Config(**SHAPE))).save_pretrained(stock := tmp_path / "stock")
    (result,) = icvit.evaluate("knn", weights=[stock], data=data[:1])
    assert result["stats"] == "data" and not (stock / "scores").exists()
    run = icvit.pretrain(*MICRO, "steps=0", "model.image_size=20", weights=stock, data=data[:1], out=tmp_path / "run")
    assert_same_tensors(final_tensors(run, "task.teacher.backbone."), load_weights(stock).tensors)
    tuned = icvit.finetune("dcvit", *BASICS, "model.image_size=16", weights=stock, data=data[:1], out=tmp_path / "dc")
    assert load_weights(tuned).description.kind() == "a DC-ViT"
