"""The API reads an array as the commands do, or refuses it."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from support import MICRO, pack_arrays

import icvit
from icvit.errors import UserError

UNTRAINED = [*MICRO, "steps=0", "eval_every=0"]


def trained_on(folder, images, *settings, **options):
    (folder / "raw").mkdir()
    for number, image in enumerate(images):
        np.save(folder / "raw" / f"{number}.npy", image)
    source = icvit.shards(folder / "raw", folder / "set", channels="dna,er", axes="CYX", workers=1, **options)
    return icvit.pretrain(*UNTRAINED, *settings, data=source.address, out=folder / "run")


@pytest.mark.parametrize(
    ("dtype", "nodata", "settings"),
    [
        ("int16", -9999, []),
        ("uint16", 0, ["data.normalize=per-image"]),
        ("float32", -3.4e38, ["data.normalize=dataset"]),
    ],
)
def test_the_value_that_marked_missing_pixels_in_training_does_so_in_arrays(dtype, nodata, settings, tmp_path):
    images = np.random.default_rng(0).integers(100, 900, (8, 2, 16, 16)).astype(dtype)
    images[::2, :, :5] = nodata
    run = trained_on(tmp_path, images, *settings, nodata=nodata)
    table = pq.read_table(icvit.embed("precision=fp32", weights=run, data=tmp_path / "set", out=tmp_path / "e.parquet"))
    expected = np.column_stack([table[name] for name in table.column_names if not name.startswith("Metadata_")])
    for options in [{}] if settings else [{}, {"stats": "data"}]:
        embedder = icvit.Embedder(run, settings=["precision=fp32"], channels=["dna", "er"], **options)
        np.testing.assert_allclose(embedder.fit_transform(images), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(32, 32, 3), (24, 40, 5), (8, 8, 200), (16, 16, 1)])
def test_channels_last_is_refused_where_no_names_give_the_count(shape, pretrained):
    images = np.ones((4, *shape), np.float32)
    with pytest.raises(UserError, match=r"\(H, W, C\)"):
        icvit.load(pretrained, stats="per-image").embed(images)
    with pytest.raises(UserError, match=r"\(H, W, C\)"):
        icvit.Embedder(pretrained, stats="data").fit(images)
    assert len(icvit.load(pretrained, stats="per-image").embed(np.moveaxis(images, 3, 1)[:1])) == 1


CAMERA = np.random.default_rng(0).gamma(4, 300, (8, 2, 16, 16)).astype(np.uint16)


@pytest.fixture(scope="module")
def on_uint16(tmp_path_factory):
    return trained_on(tmp_path_factory.mktemp("uint16"), CAMERA)


@pytest.mark.parametrize(
    "images",
    [CAMERA / 65535, CAMERA / CAMERA.max(), (CAMERA - CAMERA.mean()) / CAMERA.std(), (CAMERA // 32).astype(np.uint8)],
    ids=["of the type's range", "0 to 1", "z-scores", "uint8"],
)
def test_other_units_are_refused_by_the_api_and_the_commands(images, on_uint16, tmp_path):
    for options in ({}, {"source": "set"}):
        with pytest.raises(UserError, match=r"other units.*stats="):
            icvit.load(on_uint16, **options).embed(images)
    assert len(icvit.load(on_uint16, stats="per-image").embed(images)) == 8
    data = pack_arrays(tmp_path / "plate", images.astype(np.float32) if images.itemsize > 1 else images, ["dna", "er"])
    with pytest.raises(UserError, match=r"other units.*stats="):
        icvit.embed("source=set", weights=on_uint16, data=data.address, out=tmp_path / "e.parquet")


def test_weights_trained_on_floats_know_their_units_too(tmp_path):
    model = icvit.load(trained_on(tmp_path, fractions := (CAMERA / 8000).astype(np.float32)))
    for images in (CAMERA, fractions * 255, (fractions - fractions.mean()) / fractions.std(), fractions / 65535):
        with pytest.raises(UserError, match="other units"):
            model.embed(images)


def test_values_far_below_a_cameras_offset_are_in_other_units(tmp_path):
    model = icvit.load(trained_on(tmp_path, images := CAMERA // 8 + 200))
    for rescaled in (images / 100, np.log1p(images)):
        with pytest.raises(UserError, match="other units"):
            model.embed(rescaled)


def test_an_empty_field_of_the_training_set_is_in_its_units(tmp_path):
    images = CAMERA.astype(np.float32)
    images[0] /= 1000
    model = icvit.load(trained_on(tmp_path, images), "precision=fp32")
    np.testing.assert_allclose(model.embed(images[:1]), model.embed(images)[:1], atol=1e-4)


def test_dim_bright_blank_and_resized_images_are_in_the_same_units(on_uint16):
    model = icvit.load(on_uint16)
    for images in (CAMERA // 1000, CAMERA * 8, 0 * CAMERA, CAMERA / 7, CAMERA.astype(int), (CAMERA > 2000) * 1.0):
        assert np.isfinite(model.embed(images)).all()


def test_classes_match_by_name_in_a_set_that_lacks_one(pretrained, tmp_path):
    def dataset(name, labels, **options):
        brightness = np.array([{"a": 10, "b": 40, "c": 160}[label] for label in labels])[:, None, None, None]
        images = np.random.default_rng(0).poisson(brightness, (len(labels), 1, 16, 16)).astype(np.uint16)
        return icvit.ShardDataset(pack_arrays(tmp_path / name, images, ["dna"], label=labels), **options)

    first, second = dataset("first", "abc" * 6), dataset("second", "bc" * 4)
    pipeline = make_pipeline(icvit.Embedder(pretrained, channels=["dna"]), LogisticRegression())
    pipeline.fit([sample["image"] for sample in first], first.labels)
    assert pipeline.score([sample["image"] for sample in second], second.labels) == 1
    assert [sample["label"] for sample in dataset("third", "cb", classes=first.classes)] == [2, 1]
    with pytest.raises(UserError, match="has the classes a too"):
        dataset("fourth", "ab", classes=second.classes)


def test_pixels_get_the_gradient_of_their_scaling(backbone_with, sources, raw):
    model, images = icvit.load(backbone_with()), torch.from_numpy(raw).float().requires_grad_()
    model.prepare(images).sum().backward()
    stds = torch.tensor([channel.std for channel in sources[0].manifest.channels])
    torch.testing.assert_close(images.grad, (1 / stds)[:, None, None].expand_as(images))
