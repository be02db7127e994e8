import itertools
import math

import numpy as np
import pytest
import torch
from support import BASICS, MICRO, MODEL
from torch.utils.flop_counter import FlopCounterMode

from icvit.commands.evaluate import evaluate
from icvit.commands.train import finetune, pretrain
from icvit.evaluation.config import KnnConfig
from icvit.evaluation.knn import knn_predict
from icvit.evaluation.knn_subsets import knn_on_subsets
from icvit.evaluation.subsets import choose_subsets, summarize
from icvit.models.channel_vit import ChannelViT, ChannelViTConfig, EncoderConfig
from icvit.models.config import ViTConfig
from icvit.models.pooling import PoolingConfig


def channel_vit(encoder, pooling, depth=4, registers=0):
    vit = ViTConfig(width=16, depth=depth, heads=2, patch_size=4, image_size=12, registers=registers)
    model = ChannelViT(vit, ChannelViTConfig(encoder, pooling), [["x"], list("abc")], [2, 5]).double().eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model, torch.randn(2, 3, 12, 12, dtype=torch.float64), model.ids_of(1, "abc")


def separately(model, images, ids, chosen):
    return torch.stack([model(images[:, subset], ids[list(subset)], 1)[1] for subset in chosen], dim=1)


@torch.no_grad()
@pytest.mark.parametrize("layers", [[], [1], [3], [2, 4]])
@pytest.mark.parametrize("pooling", [PoolingConfig("dag"), PoolingConfig("cls"), PoolingConfig("cls", "gate")])
def test_shared_blocks_give_the_logits_of_separate_passes(layers, pooling):
    encoder = EncoderConfig(dsa=True, layers=layers, memory_tokens=2, alpha_per_source=True)
    (model, images, ids), chosen = channel_vit(encoder, pooling, registers=1), choose_subsets(3, 255, 0)
    torch.testing.assert_close(model.logits_on_subsets(images, ids, 1, chosen), separately(model, images, ids, chosen))


@torch.no_grad()
def test_a_dcvit_does_its_first_blocks_once():
    model, images, ids = channel_vit(EncoderConfig(dsa=True), PoolingConfig("dag", hidden=4), depth=12)
    chosen = choose_subsets(3, 255, 0)
    with FlopCounterMode(display=False) as together:
        model.logits_on_subsets(images, ids, 1, chosen)
    with FlopCounterMode(display=False) as apart:
        separately(model, images, ids, chosen)
    # 3 of 12 blocks see the 3 channels once, where the 7 subsets hold 12.
    assert together.get_total_flops() / apart.get_total_flops() == pytest.approx(0.75 + 0.25 * 3 / 12, abs=0.01)


@pytest.mark.parametrize("multi_label", [False, True])
def test_knn_from_shared_dot_products_is_knn_on_each_subset(multi_label):
    train, queries = (torch.randn(n, 5, 7, dtype=torch.float64) * torch.arange(1, 6)[:, None] for n in (90, 40))
    labels, chosen = torch.rand(90, 3) < 0.5 if multi_label else torch.randint(4, (90,)), choose_subsets(5, 255, 0)
    plain = [knn_predict(train[:, s].flatten(1), labels, queries[:, s].flatten(1), KnnConfig()) for s in chosen]
    torch.testing.assert_close(knn_on_subsets(train, labels, queries, chosen, KnnConfig()), torch.stack(plain))


@pytest.mark.parametrize("channels", [1, 2, 8, 9, 18, 100])
def test_subsets_are_all_there_or_a_sample_that_covers_every_size(channels):
    chosen = choose_subsets(channels, 255, 0)
    assert len(set(chosen)) == len(chosen) == min(255, 2**channels - 1) and chosen[-1] == tuple(range(channels))
    counts = {size: len(list(members)) for size, members in itertools.groupby(chosen, len)}
    assert list(counts) == list(range(1, channels + 1)) and counts.get(channels - 1, 1) == math.comb(channels, 1)


def test_the_summary_by_size_and_channel():
    summary = summarize({(0,): 0.2, (1,): 0.6, (0, 1): 0.7}, ["a", "b"])
    assert summary["drop_loss"] == pytest.approx({"a": 0.1, "b": 0.5})
    assert summary["by_size"][0] == pytest.approx(
        {"size": 1, "mean": 0.4, "std": np.std([0.2, 0.6], ddof=1), "count": 2}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("frozen", []), ("frozen", ["features.channels=mean"]), ("fused", []), ("dcvit", []), ("early-fusion", [])],
)
def test_each_subset_scores_as_it_does_alone(kind, settings, pretrained, noisy, tmp_path):
    data, protocol, weights = [noisy.address], "knn", pretrained
    if kind == "fused":
        weights = pretrain(*MICRO, "channels.mode=fused", "steps=0", data=data, out=tmp_path)
    elif kind != "frozen":
        protocol, weights = (
            "accuracy",
            finetune(
                kind,
                *MODEL,
                *BASICS,
                "steps=30",
                "keep=last",
                "eval_every=0",
                "optimizer.lr=0.01",
                data=data,
                out=tmp_path,
            ),
        )
    (result,) = evaluate("subsets", "precision=fp32", *settings, weights=[weights], data=data)
    assert len({row["score"] for row in result["subsets"]}) > 1 and not result["sampled"]
    for row in result["subsets"][::2]:
        (alone,) = evaluate(
            protocol, "precision=fp32", *settings, weights=[weights], data=data, channels=row["channels"]
        )
        assert alone["accuracy"] == row["score"]
    assert alone["confusion"] == result["confusion"]
