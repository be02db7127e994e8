"""FrozenModel holds what a batch needs, however large the job."""

import ctypes

import numpy as np
import pytest
import torch
from support import MICRO, pack_stripes

import icvit
from icvit.evaluation import linear
from icvit.evaluation.config import LinearConfig
from icvit.evaluation.partitions import Partition
from icvit.inference.encoders.base import Encoder


def batch_sizes(model):
    """Fills as the model runs."""
    sizes, backbone = [], getattr(model.network, "backbone", model.network)
    backbone.patch_embed.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


def test_large_images_go_in_smaller_batches(pretrained, raw, monkeypatch):
    monkeypatch.setattr("icvit.data.images.MAX_BATCH_PIXELS", 2 * 3 * 64 * 64)
    model, large = icvit.load(pretrained, "precision=fp32", source="cells"), raw.repeat(4, axis=2).repeat(4, axis=3)
    images, sizes = [*large, *raw, *raw], batch_sizes(model)
    features = model.embed(images)
    assert sizes == [2, 7]
    np.testing.assert_allclose(features, np.concatenate([model.embed([image]) for image in images]), atol=1e-5)


@pytest.mark.parametrize("method", ["logits", "channel_features", "patch_features"])
def test_outputs_come_in_batches_and_keep_gradients_only_for_training(method, mcvit, raw):
    model = icvit.load(mcvit, "batch_size=2")
    sizes = batch_sizes(model)
    assert not getattr(model, method)(raw).requires_grad and sizes == [2, 1]
    assert getattr(model.train(), method)(raw).requires_grad


def test_the_api_leaves_the_allocator_alone(pretrained, raw, data, tmp_path, monkeypatch):
    opened = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name, *rest, **more: opened(name or pytest.fail("libc"), *rest, **more))
    icvit.load(pretrained, source="cells").embed(raw)
    icvit.Embedder(pretrained, source="cells").fit_transform(raw)
    icvit.embed(weights=pretrained, data=data[0], out=tmp_path / "e.parquet")
    icvit.evaluate("knn", weights=pretrained, data=data[0])


def test_probes_in_parts_choose_and_predict_as_the_whole_grid_does(monkeypatch):
    labels = torch.arange(300) % 5
    features = torch.randn(300, 12) + 1.5 * torch.randn(5, 12)[labels] * (torch.arange(12) >= 4)
    probes = linear.Probes(features, labels, 5, LinearConfig([1e-5, 1e-3, 0.1], steps=30), 0, torch.device("cpu"))
    partition, choices = Partition(*np.split(np.arange(300), 3)), [slice(0, 4), slice(0, 12), slice(2, 6)]
    whole, sizes, fit = probes.predict(partition, choices), [], linear.Probes.fit

    def measured(*arguments):
        grid = fit(*arguments)
        sizes.append(sum(weight.numel() for weight, *_ in grid.layers))
        return grid

    monkeypatch.setattr(linear, "MAX_WEIGHTS", 120, raising=False)
    monkeypatch.setattr(linear.Probes, "fit", measured)
    predictions, head = probes.predict(partition, choices)
    assert max(sizes) <= 120 and head == whole[1] and head.columns == choices[1] and torch.equal(predictions, whole[0])


def test_many_channels_are_averaged_batch_by_batch_or_held_a_few_rows_at_a_time(tmp_path, monkeypatch):
    data = pack_stripes(tmp_path / "set", [f"m{number}" for number in range(20)], "uint8", (16, 16)).address
    run, held, compute = (
        icvit.pretrain(*MICRO, "steps=0", "eval_every=0", data=data, out=tmp_path / "run"),
        [],
        Encoder.run,
    )

    def measured(*arguments):
        outputs = compute(*arguments)
        held.append(outputs["features"].shape)
        return outputs

    monkeypatch.setattr("icvit.inference.encoders.base.MAX_VALUES", 5000, raising=False)
    monkeypatch.setattr(Encoder, "run", measured)
    for number, setting in enumerate(["features.channels=mean", "features.channels=concat"]):
        assert icvit.evaluate("knn", "cache=false", setting, weights=run, data=data)[0]["accuracy"] == 1
        icvit.embed(setting, weights=run, data=data, out=tmp_path / f"{number}.parquet")
        assert max(shape.numel() for shape in held) <= 5000 and held[-1][1] == (1, 20)[number]
