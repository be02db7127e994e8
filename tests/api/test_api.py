import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import textbook
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import MICRO, pack_arrays
from torch.utils.data import DataLoader

import icvit
from icvit.errors import UserError
from icvit.weights.store import load_weights


def embedded(weights, data, out, *settings, **options):
    table = pq.read_table(icvit.embed("precision=fp32", *settings, weights=weights, data=data, out=out, **options))
    return np.column_stack([table[name] for name in table.column_names if not name.startswith("Metadata_")])


def images_of(dataset):
    return [sample["image"] for sample in dataset]


def test_importing_icvit_does_not_import_torch_and_every_name_is_there():
    subprocess.run([sys.executable, "-c", "import sys, icvit; assert 'torch' not in sys.modules"], check=True)
    assert all(callable(getattr(icvit, name)) for name in dir(icvit) if name != "__version__")


@pytest.mark.parametrize(
    ("run", "settings", "channels"),
    [
        ("pretrained", [], ["dna", "actin", "er"]),
        ("pretrained", ["stats=per-image", "input.size=24", "input.fit=squeeze", "features.channels=mean"], ["er"]),
        ("dcvit", [], ["er", "dna"]),
        ("mcvit", [], ["dna", "actin", "er"]),
    ],
)
def test_a_loaded_model_gives_the_rows_of_embed(run, settings, channels, request, data, tmp_path):
    weights = request.getfixturevalue(run)
    features = icvit.load(weights, "precision=fp32", *settings, channels=channels).embed(
        images_of(icvit.ShardDataset(data[0], None, channels))
    )
    expected = embedded(weights, data[0], tmp_path / "e.parquet", *settings, channels=channels)
    np.testing.assert_allclose(features, expected, atol=1e-4)


def test_so_does_an_early_fusion_model_with_some_of_its_channels(data, tmp_path):
    run = icvit.pretrain(*MICRO, "steps=0", "channels.mode=fused", data=data[:1], out=tmp_path / "run")
    features = icvit.load(run, "precision=fp32", channels=["er", "dna"]).embed(
        images_of(icvit.ShardDataset(data[0], None, ["er", "dna"]))
    )
    np.testing.assert_allclose(
        features, embedded(run, data[0], tmp_path / "e.parquet", channels=["er", "dna"]), atol=1e-4
    )


@pytest.mark.parametrize("stats", ["per-image", "data"])
def test_missing_pixels_constant_planes_and_mixed_sizes_are_treated_as_in_embed(stats, pretrained, tmp_path):
    images = [np.random.default_rng(n).normal(900, 5, (2, 16 + n, 20)).astype(np.float32) for n in range(4)]
    images[0][0, :5], images[1][1], images[2][0, 3, 3], images[3][1] = np.nan, 7, np.inf, np.nan
    plate = pack_arrays(tmp_path / "plate", images, ["x", "y"])
    features = icvit.Embedder(pretrained, settings=["precision=fp32"], stats=stats).fit_transform(images)
    expected = embedded(pretrained, plate.address, tmp_path / "e.parquet", f"stats={stats}")
    np.testing.assert_allclose(features, expected, atol=1e-3)


def test_patch_features_lie_where_their_patches_do_and_pass_gradients(backbone_with, sources, raw):
    weights, channel = load_weights(backbone_with(registers=2)), sources[0].manifest.channels[1]
    model = icvit.load(weights.address)
    plane = torch.from_numpy((raw[2, 1:2] - channel.mean) / channel.std).float()
    tokens = textbook.vit(weights.tensors, weights.description.backbone, plane)
    torch.testing.assert_close(model.patch_features(raw)[2, 1], tokens[3:].view(4, 4, -1), atol=1e-4, rtol=0)
    torch.testing.assert_close(model.channel_features(raw)[2, 1, :24], tokens[0], atol=1e-4, rtol=0)
    model(raw).square().sum().backward()
    assert model.network.cls_token.grad.abs().sum() > 0


def test_arrays_as_files_give_them_make_no_difference(pretrained, raw):
    model = icvit.load(pretrained, source="cells")
    for same in (raw.astype(">u2"), raw[..., ::-1].copy()[..., ::-1], torch.from_numpy(raw), list(raw), raw / 1):
        np.testing.assert_allclose(model.embed(same), model.embed(raw), atol=1e-5)


def test_mistakes_are_named(pretrained, dcvit, raw):
    model = icvit.load(pretrained, source="cells")
    mistakes = {
        "Say what your images hold": lambda: icvit.load(pretrained),
        "no statistics for x": lambda: icvit.load(pretrained, channels=["x"]),
        "list of names": lambda: icvit.load(pretrained, channels="dna"),
        "not finetuned on the channel x": lambda: icvit.load(dcvit, channels=["dna", "x"], stats="per-image"),
        r"give \[image\]": lambda: model(raw[0]),
        "expects 3 channels": lambda: model(raw.transpose(0, 2, 3, 1)),
        "these are uint8": lambda: icvit.load(pretrained, channels=["dna"])(raw[:, :1].astype(np.uint8)),
        "no classifier": lambda: model.logits(raw),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UserError, match=message):
            mistake()


def test_the_dataset_serves_a_data_loader_in_listing_order(raw, tmp_path):
    source = pack_arrays(tmp_path / "set", raw, ["a", "b", "c"], label=["z", "y", "z"], split=["test", "train", "test"])
    dataset = icvit.ShardDataset(source.address, "test", ["c", "a"])
    (batch,) = DataLoader(dataset, batch_size=4, num_workers=1)
    assert np.array_equal(batch["image"], raw[[0, 2]][:, [2, 0]]) and batch["id"] == ["0.npy", "2.npy"]
    assert [dataset.classes[label] for label in batch["label"]] == ["z", "z"] and dataset.classes == ["y", "z"]


def test_the_transformer_cross_validates_in_a_pipeline(pretrained, data):
    dataset = icvit.ShardDataset(data[0])
    pipeline = make_pipeline(icvit.Embedder(pretrained, source="cells"), StandardScaler(), LogisticRegression())
    assert cross_val_score(pipeline, np.stack(images_of(dataset)), dataset.labels, cv=2).mean() > 0.9
