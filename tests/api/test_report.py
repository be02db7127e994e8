import json
import shutil

import numpy as np
import pytest
import textbook
import torch
from support import BASICS, MICRO, MODEL, pack_arrays

import icvit
from icvit.errors import UserError
from icvit.reporting import activations
from icvit.reporting.matrices import confusion_matrix
from icvit.weights.store import load_weights

LABELS = ['<script>console.error("ran")</script>', '"><img src=missing.png> $x_$ {{ 7 * 7 }} 核']
CHANNELS = ["<blink>dna", r"$\bad{$ & co"]


@pytest.mark.slow
def test_the_page_opens_in_chromium_with_no_error_and_no_request_and_markup_stays_text(browser, tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (40, 2, 16, 16)).astype(np.uint8)
    splits = ["train"] * 24 + ["val"] * 8 + ["test"] * 8
    data = [pack_arrays(tmp_path / "<u>cells", images, CHANNELS, label=LABELS * 20, split=splits).address]
    run = icvit.pretrain(*MICRO, data=data, out=tmp_path / "<marquee>run")
    tuned = icvit.finetune("dcvit", *BASICS, weights=run, data=data, out=tmp_path / "tuned")
    (scored,) = icvit.evaluate("knn", weights=[run], data=data)
    icvit.evaluate("subsets", weights=[tuned], data=data)
    file = icvit.report(run, tuned, out=tmp_path / "report.html")

    page, events = browser.new_page(), []
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(error.message))
    page.on("request", lambda request: request.url == file.as_uri() or events.append(request.url))
    page.goto(file.as_uri(), wait_until="networkidle")
    assert [event for event in events if not event.startswith("data:")] == []
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("script, blink, marquee, u, img:not([src^='data:'])").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    text = page.inner_text("body")
    titles = ["Loss", "Teacher entropy", "Images per second", "Confusion matrix", "Accuracy with fewer channels"]
    titles += [
        "Embedding map",
        "Attention",
        "Patch PCA",
        "Correlation of tokens",
        "Learned alphas",
        "Channel importance",
    ]
    for expected in [*LABELS, *CHANNELS, "<marquee>run", "<u>cells", f"{scored['accuracy']:.1%}", *titles]:
        assert expected in text


def test_attention_is_the_last_blocks_from_cls(backbone_with, raw):
    weights = load_weights(backbone_with(depth=1, registers=1))
    model, tensors = icvit.load(weights.address), weights.tensors
    plane, block = model.prepare(raw)[0, 2], textbook.under(tensors, "blocks.0.")
    patches = torch.conv2d(plane[None], tensors["patch_embed.proj.weight"], tensors["patch_embed.proj.bias"], stride=4)
    tokens = torch.cat([tensors["cls_token"][0], patches.flatten(1).T]) + tensors["pos_embed"][0]
    tokens = torch.cat([tokens[:1], tensors["register_tokens"][0], tokens[1:]])
    q, k, _ = textbook.linear(block, "attn.qkv", textbook.norm(block, "norm1", tokens)).chunk(3, dim=1)
    heads = [(a[0] @ b.T / 8**0.5).softmax(0) for a, b in zip(q.chunk(3, 1), k.chunk(3, 1), strict=True)]
    torch.testing.assert_close(activations.attention_and_patches(model, raw[0])[0][2], torch.stack(heads).mean(0)[2:])


def test_an_mc_vits_attention_follows_its_channel(mcvit, raw):
    forward, backward = (icvit.load(mcvit, channels=["dna", "actin", "er"][::order]) for order in (1, -1))
    maps = activations.attention_and_patches(forward, raw[0])[0]
    torch.testing.assert_close(maps.flip(0), activations.attention_and_patches(backward, raw[0, ::-1])[0])
    assert maps.shape == (3, 16) and 0.5 < maps.sum() < 1 and not torch.allclose(maps[0], maps[2])


@torch.no_grad()
def test_correlations_are_pearsons(pretrained):
    first, other = torch.rand(2, 20, 16, 16) - 0.5
    images = torch.stack([first, 3 * first, -first, other], dim=1)
    model = icvit.load(pretrained, stats="per-image")
    tokens, features = activations.channel_correlations(model, images)
    np.testing.assert_allclose(tokens[0, :3], [1, 1, -1], atol=1e-5)
    assert abs(tokens[0, 3]) < 0.1
    each = model.channel_features(images).double()
    np.testing.assert_allclose(features, np.corrcoef((each - each.mean(0)).transpose(0, 1).flatten(1)), atol=1e-4)


@torch.no_grad()
def test_alphas_and_importance_are_the_models(dcvit):
    model, tensors = icvit.load(dcvit, source="radar"), load_weights(dcvit).tensors
    assert activations.alphas(model) == {n + 1: float(tensors[f"backbone.blocks.{n}.attn.alpha"][1]) for n in (0, 1)}
    images = torch.randn(3, 2, 16, 16)
    channels = model.network.pooling.within(model.tokens(images).patches)  # (B, C, D); DAG takes their maximum
    second = (channels[:, 1] > channels[:, 0]).float().mean().item()
    assert second != 0.5 and activations.channel_importance(model, images).tolist() == pytest.approx(
        [1 - second, second]
    )


def test_a_matrix_too_large_to_read_is_a_picture():
    matrix = confusion_matrix(np.eye(161, dtype=int).tolist(), list(map(str, range(161))))
    assert matrix.uri.startswith("data:image/png") and not matrix.cells


def test_stale_scores_the_users_own_files_and_moved_data_are_left_out(raw, tmp_path):
    source = pack_arrays(tmp_path / "cells", raw[:, :1], ["dna"])
    run = icvit.pretrain(*MICRO, "steps=0", data=[source.address], out=tmp_path / "run")
    (run / "scores").mkdir()
    old = {"format_version": 1, "weights_fingerprint": "earlier"}
    for name, score in {"old": old, "own": {"weights_fingerprint": load_weights(run).fingerprint}}.items():
        (run / "scores" / f"{name}.json").write_text(json.dumps(score | {"accuracy": 0.123}))
    moved = shutil.move(source.address, tmp_path / "moved")
    page = icvit.report(run, out=tmp_path / "r.html").read_text()
    assert "12.3%" not in page and "shards have moved" in page and "Patch PCA" not in page
    assert "Patch PCA" in icvit.report(run, out=tmp_path / "r.html", data=moved).read_text()


def test_a_model_that_fuses_channels_and_one_that_does_not_fit_share_a_page(data, dcvit, tmp_path):
    fused = icvit.finetune("early-fusion", *MODEL, *BASICS, "steps=0", data=data[2:], out=tmp_path / "fused")
    page = icvit.report(fused, dcvit, out=tmp_path / "r.html", data=data[2:]).read_text()
    assert 'colspan="13"' in page and "dcvit: No pictures of bands" in page


def test_someone_elses_page_is_not_replaced(pretrained, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(UserError, match="icvit did not write it"):
        icvit.report(pretrained, out=tmp_path / "index.html")
