import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from support import MICRO, ROOT, pack_arrays, pack_stripes

import icvit
from icvit.errors import UserError


def card_code(folder):
    return re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]


def follow_card(folder, raw):
    """The variables that the card's code leaves."""
    variables = {"FOLDER": str(folder), "raw": raw}
    with torch.no_grad():
        exec(card_code(folder), variables)
    return variables


@torch.no_grad()
def our_tokens(weights, raw):
    return torch.cat(icvit.load(weights, source="cells").tokens(raw), dim=2).flatten(0, 1).numpy()


@pytest.mark.slow
def test_a_pretrained_run_gives_our_features_in_each_library_without_icvit(pretrained, raw, tmp_path):
    np.save(tmp_path / "raw.npy", raw)
    script = ["import sys, numpy, torch", "sys.modules['icvit'] = None", "torch.set_grad_enabled(False)"]
    for library in ("transformers", "timm", "onnx"):
        code = card_code(icvit.export(pretrained, out=tmp_path / library, format=library))
        script += [f"FOLDER, raw = '{library}', numpy.load('raw.npy')", code, "numpy.save(FOLDER, tokens)"]
    subprocess.run([sys.executable, "-c", "\n".join(script)], cwd=tmp_path, check=True)
    for library in ("transformers", "timm", "onnx"):
        gap = np.abs(np.load(tmp_path / f"{library}.npy") - our_tokens(pretrained, raw)).max()
        print(f"largest difference in {library}: {gap:.1e}")
        assert gap < 1e-4
    assert str(ROOT).encode() not in (tmp_path / "onnx" / "model.onnx").read_bytes()


@pytest.mark.parametrize("library", ["transformers", "timm"])
@pytest.mark.parametrize("settings", [{}, {"registers": 2, "layerscale": 0.5}, {"swiglu": True, "qkv_bias": False}])
def test_every_kind_of_backbone_survives(library, settings, backbone_with, raw, tmp_path):
    weights = backbone_with(**settings)
    tokens = follow_card(icvit.export(weights, out=tmp_path / "out", format=library), raw)["tokens"]
    np.testing.assert_allclose(tokens, our_tokens(weights, raw), atol=1e-4, rtol=0)
    np.testing.assert_allclose(our_tokens(tmp_path / "out", raw), our_tokens(weights, raw), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ([], (40, 27)),
        ([], (200, 12)),
        (["channels.mode=fused"], (9, 14)),
        (["data.normalize=exposure", "data.fit=crop"], (21, 38)),
        (["data.normalize=per-image"], (16, 16)),
    ],
)
def test_the_cards_code_gives_the_features_of_awkward_images(settings, shape, data, tmp_path):
    """It is written apart from icvit's own preprocessing, so each also checks the other."""
    run = icvit.pretrain(*MICRO, "steps=0", *settings, data=data[:1], out=tmp_path / "run")
    raw = np.random.default_rng(0).gamma(4, 20, (4, 3, *shape)).astype(np.float32)
    raw[0, 0, 5, 5], raw[1, 1, :3], raw[2, 2], raw[3, 0, 2:-2], raw[3, 1] = 65535, np.nan, 0, np.nan, raw[3, 1] + 3000
    raw[0, 1, ::3, 2], raw[0, 2, 2:6, 3], raw[1, 0, 4, 4], raw[1, 2, 1, 1] = 65535, 5000, -32768, 900
    card = follow_card(icvit.export(run, out=tmp_path / "out", format="timm"), raw)
    np.testing.assert_allclose(card["features"], icvit.load(run, "precision=fp32").embed(raw), atol=2e-4)


def test_exports_and_their_bare_tensor_files_load_back_with_their_statistics(pretrained, raw, tmp_path):
    expected = icvit.load(pretrained, source="cells").embed(raw)
    assert np.array_equal(follow_card(icvit.export(pretrained, out=tmp_path / "a"), raw)["features"], expected)
    folder = icvit.export(pretrained, out=tmp_path / "b", format="transformers")
    np.testing.assert_allclose(icvit.load(folder, source="cells").embed(raw), expected, atol=1e-6)
    folder = icvit.export(pretrained, out=tmp_path / "c", format="timm")
    for address in (folder, folder / "model.safetensors", tmp_path / "b" / "model.safetensors"):
        np.testing.assert_allclose(icvit.load(address, source="cells").embed(raw), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["dcvit", "mcvit"])
def test_a_finetuned_model_in_onnx_takes_any_channels(run, request, raw, sources, tmp_path):
    weights = request.getfixturevalue(run)
    card = follow_card(icvit.export(weights, out=tmp_path, format="onnx"), raw)
    for present, count in (([0, 1, 2], 3), ([2, 0], 2), ([1], 1)):
        model = icvit.load(weights, channels=[sources[0].channel_names[place] for place in present])
        inputs = {name: card[name][:count, present] for name in ("images", "levels")} | {"channels": np.array(present)}
        expected = model(raw[:count, present]).detach(), model.logits(raw[:count, present])
        gaps = [np.abs(a - b.numpy()).max() for a, b in zip(card["session"].run(None, inputs), expected, strict=True)]
        print(f"largest difference with the channels {present}: {max(gaps):.1e}")
        assert max(gaps) < 1e-4
    if run == "dcvit":
        radar = icvit.load(weights, source="radar")
        images = 30 * torch.randn(2, 2, 16, 16)
        inputs = {"images": radar.prepare(images).numpy(), "levels": radar.levels(images).numpy(), "channels": [0, 1]}
        _, logits = onnxruntime.InferenceSession(tmp_path / "model-1.onnx").run(None, inputs)
        np.testing.assert_allclose(logits, radar.logits(images), atol=1e-4)


def test_the_card_has_this_models_scores_and_keeps_names_as_text(tmp_path):
    source = pack_stripes(tmp_path / "cells", ["a|b", "<img src=x>"], "uint8", (16, 16))
    run = icvit.pretrain(*MICRO, data=[source.address], out=tmp_path / "run")
    (result,) = icvit.evaluate("knn", "knn.k=3", weights=[run], data=[source.address])
    card = (icvit.export(run, out=tmp_path / "out") / "README.md").read_text()
    assert f"| {result['accuracy']:.1%} |" in card and f"{source.manifest.channels[0].mean:.6g}" in card
    assert "| knn.k=3 |" in card
    assert r"| a\|b |" in card and r"\<img src=x\>" in card and "prototypes: 24" in card
    assert "None were measured" in (icvit.export(run, out=tmp_path / "other", size=8) / "README.md").read_text()


@pytest.mark.slow
def test_an_export_never_replaces_a_users_file(pretrained, data, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(UserError, match=r"has its own README\.md"):
        icvit.export(pretrained, out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["README.md"]
    out = icvit.export(pretrained, out=tmp_path / "out")
    (out / "README.md").write_text("edited")
    assert (icvit.export(pretrained, out=out) / "README.1.md").read_text() == "edited"
    (out / "model.safetensors").write_text("trained further")
    icvit.evaluate("knn", weights=pretrained, data=data[:1])
    assert (icvit.export(pretrained, out=out) / "model.1.safetensors").read_text() == "trained further"
    assert not (out / "README.2.md").exists()  # the card that it replaced was its own
    with pytest.raises(UserError, match="another format"):
        icvit.export(pretrained, out=out, format="timm")
    with pytest.raises(UserError, match="a file or a run"):
        icvit.export(pretrained, out=pretrained)


def test_what_a_library_cannot_hold_is_refused(dcvit, backbone_with, tmp_path):
    with pytest.raises(UserError, match="Use --format onnx"):
        icvit.export(dcvit, out=tmp_path / "out", format="transformers")
    with pytest.raises(UserError, match="epsilon"):
        icvit.export(backbone_with(norm_eps=1e-12), out=tmp_path / "out", format="timm")
    assert not (tmp_path / "out").exists()


def test_the_cards_code_allows_for_statistics_that_hot_pixels_inflated(tmp_path):
    raw = np.random.default_rng(0).poisson(2, (8, 1, 16, 16)).astype(np.uint16)
    raw[::4, 0, 3, 3] = 65535
    run = icvit.pretrain(*MICRO, "steps=0", data=pack_arrays(tmp_path / "set", raw).address, out=tmp_path / "run")
    card = follow_card(icvit.export(run, out=tmp_path / "out", format="timm"), raw)
    np.testing.assert_allclose(card["levels"], icvit.load(run).levels(raw), atol=1e-4)
