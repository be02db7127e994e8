"""With default settings, brightness and the ends of an image reach the scores, and hot pixels do not."""

import numpy as np
import pytest
import torch
from support import BASICS, MICRO, MODEL, pack_arrays

import icvit
from icvit.data.images import fit_square
from icvit.data.scaling import standardize
from icvit.data.shards import Channel

COUNT = 160
CLASS = np.arange(COUNT) % 2
FINETUNING = [*MODEL, *BASICS, "steps=60", "batch_size=16", "log_every=100", "keep=last", "eval_every=0"]


def packed(folder, images, dtype="uint16", **columns):
    splits = [("train", "train", "val", "train", "test", "train", "train", "test")[n // 2 % 8] for n in range(COUNT)]
    names = ["dna", "gfp", "er"][: images.shape[1]]
    return pack_arrays(folder, images.astype(dtype), names, label=CLASS.tolist(), split=splits, **columns).address


def cells(rng, channels=3):
    """A blob of any size and place in each plane, of a brightness that varies by a fifth."""
    y, x, width = (rng.uniform(*ends, (COUNT, channels, 1, 1)) for ends in ((4, 12), (4, 12), (2, 4)))
    blobs = np.exp(-((np.arange(16)[:, None] - y) ** 2 + (np.arange(16) - x) ** 2) / (2 * width**2))
    return (30 + 200 * blobs + rng.normal(0, 4, blobs.shape)) * rng.uniform(0.8, 1.2, y.shape)


def one_channel_brighter(rng):
    images = cells(rng)
    images[CLASS == 1, 1] *= 4
    return images, "uint16"


def brighter_above_a_cameras_offset(rng):
    return one_channel_brighter(rng)[0] / 4 + 5000, "uint16"


def more_counts_among_hot_pixels(rng):
    images = rng.poisson(one_channel_brighter(rng)[0] / 200)
    images[::5, :, 3, 3] = 65535
    return images, "uint16"


def stronger_around_zero(rng):
    images = rng.normal(0, 1e-3, (COUNT, 2, 16, 16))
    images[CLASS == 1, 1] *= 4
    return images, "float32"


def different_at_one_end(rng):
    """A bright square, or its pixels scattered, so that the levels are the same."""
    images, end = rng.normal(100, 10, (COUNT, 1, 32, 96)), np.pad(np.ones((12, 12)), [(10, 10), (6, 6)])
    for image, label in zip(images, CLASS, strict=True):
        image[0, :, :24] += 300 * (end if label else rng.permutation(end.ravel()).reshape(end.shape))
    return images, "uint16"


def accuracy(protocol, weights, data):
    return icvit.evaluate(protocol, "precision=fp32", weights=weights, data=data)[0]["accuracy"]


@pytest.fixture(
    scope="module",
    params=[
        one_channel_brighter,
        brighter_above_a_cameras_offset,
        more_counts_among_hot_pixels,
        stronger_around_zero,
        different_at_one_end,
    ],
)
def labelled(request, tmp_path_factory):
    return packed(tmp_path_factory.mktemp("signal") / "set", *request.param(np.random.default_rng(0)))


@pytest.mark.slow
def test_frozen_features_tell_the_classes_apart(labelled, tmp_path):
    run = icvit.pretrain(*MICRO, "eval_every=0", data=labelled, out=tmp_path)
    assert accuracy("linear", run, labelled) >= 0.9 and accuracy("knn", run, labelled) >= 0.9


@pytest.mark.slow
def test_a_finetuned_model_tells_the_classes_apart(labelled, tmp_path):
    size = icvit.ShardDataset(labelled).source.manifest.height[0]
    run = icvit.finetune(*FINETUNING, "steps=120", f"model.image_size={size}", data=labelled, out=tmp_path)
    assert accuracy("accuracy", run, labelled) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["chadavit dcvit", "early-fusion"])
def test_other_encoders_see_brightness_too_and_so_do_their_subsets(recipe, tmp_path):
    data = packed(tmp_path / "set", *one_channel_brighter(np.random.default_rng(0)))
    run = icvit.finetune(*recipe.split(), *FINETUNING, data=data, out=tmp_path / "run")
    (result,) = icvit.evaluate("subsets", "precision=fp32", weights=run, data=data)
    assert result["accuracy"] >= 0.9 and result["drop_loss"]["gfp"] > 0.2


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Fields of one class each, whose gain varies 50-fold."""
    tmp_path = tmp_path_factory.mktemp("uneven")
    rng, fields = np.random.default_rng(0), np.arange(COUNT) // 16 * 2 + CLASS
    splits = [("train", "train", "val", "train", "test")[field // 2 % 5] for field in fields]
    shapes = 100 + rng.normal(0, 10, (COUNT, 3, 16, 16))
    shapes[CLASS == 1, 0] += 10 * (np.arange(16) % 2)
    images = shapes * np.exp(rng.uniform(0, 4, (fields.max() + 1, 3, 1, 1)))[fields]
    return pack_arrays(
        tmp_path / "set", images.astype("uint16"), label=CLASS.tolist(), split=splits, group=fields
    ).address


def test_knn_leaves_out_levels_that_mislead(uneven, tmp_path):
    data, run = uneven, icvit.pretrain(*MICRO, "steps=0", "eval_every=0", data=uneven, out=tmp_path)
    chosen, forced, subsets = (
        icvit.evaluate(*words, "precision=fp32", weights=run, data=data)[0]
        for words in (["knn"], ["knn", "features.levels=true"], ["subsets"])
    )
    assert (chosen["levels"], forced["levels"]) == (False, True)
    assert subsets["accuracy"] == chosen["accuracy"] >= 0.9 > forced["accuracy"]


@pytest.mark.slow
@pytest.mark.parametrize("misleading", [False, True])
def test_finetuning_keeps_levels_unless_they_mislead_on_validation_rows(misleading, tmp_path):
    """The shapes differ too, but in train rows the brightness is the easier to learn."""
    images = 100 + np.random.default_rng(0).normal(0, 10, (COUNT, 1, 16, 16))
    images[CLASS == 1] += 60 * misleading * (np.arange(16) % 2 - 0.5)
    in_val = np.arange(COUNT) // 2 % 8 == 2
    images[(CLASS == 1) ^ (in_val & misleading)] *= 30
    data = packed(tmp_path / "set", images)
    run = icvit.finetune(*FINETUNING, "steps=100", "keep=best", "eval_every=50", data=data, out=tmp_path / "run")
    model = icvit.load(run)
    assert bool(model.network.level_embed.any()) != misleading
    assert (model.logits(images[in_val]).argmax(dim=1).numpy() == CLASS[in_val]).mean() >= 0.9


@pytest.mark.parametrize("hot", [1, 3, 7])
def test_hot_pixels_hardly_change_an_images_features_or_the_contrast_of_others(hot, tmp_path):
    rng = np.random.default_rng(0)
    clean = np.kron(cells(rng, 1), np.ones((2, 2))).round()
    spoilt = clean.copy()
    for image in spoilt[::5]:
        image[0, 2 * rng.permutation(16)[:hot], rng.permutation(32)[:hot]] = 65535
    settings = [*MICRO, "steps=0", "eval_every=0", "model.image_size=32"]
    model = icvit.load(icvit.pretrain(*settings, data=packed(tmp_path / "set", spoilt), out=tmp_path / "run"))
    contrasts = model.prepare(spoilt).std(dim=(2, 3))
    assert contrasts.min() > 0.5 and contrasts.max() < 1.1
    distances = torch.cdist(model(spoilt[::5]), model(clean))
    assert distances[range(32), range(0, COUNT, 5)].mean() < 0.2 * distances.mean()


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_a_disk_at_the_end_of_a_long_image_is_seen_and_stays_round(shape, tmp_path):
    disk = np.hypot(*(np.indices(shape) - 7.5)) < 6
    data = packed(tmp_path / "set", np.arange(COUNT)[:, None, None, None] + 900 * disk)
    run = icvit.pretrain(*MICRO, "steps=0", "eval_every=0", "model.image_size=24", data=data, out=tmp_path / "run")
    plane = icvit.load(run).prepare([100 + 900 * disk[None]])[0, 0]
    seen = plane > plane.max() / 2
    assert seen.any(dim=0).sum() == seen.any(dim=1).sum() == 6


def test_a_short_upright_line_is_no_hot_pixel():
    planes = np.zeros((2, 32, 32), np.float32)
    planes[0, 4:8, 5] = planes[1, 5, 4:8] = 100
    standardize(planes, None, "levels")
    assert planes[0].max() == planes[1].max() > 1


@pytest.mark.parametrize("mean", [0, 300])
def test_a_cold_pixel_does_not_flatten_a_signed_plane(mean):
    planes = np.random.default_rng(0).normal(mean, 40, (32, 32)).astype(np.float32)[None].repeat(2, axis=0)
    planes[1, 3, 3] = -32768
    levels = standardize(planes, [Channel("vv", mean, 40, -200, 500)] * 2, "levels").levels
    assert np.abs(planes[0] - planes[1])[4:].max() < 0.05 and np.abs(levels[0] - levels[1]).max() < 0.05


def test_one_very_low_pixel_in_a_set_does_not_hide_its_levels():
    plane = np.random.default_rng(0).gamma(4, 20, (32, 32)).astype(np.float32)
    channel = Channel("dna", mean=200, std=200, min=-32768, max=1500)
    dim, bright = standardize(np.stack([plane, 4 * plane]), [channel] * 2, "levels").levels[:, 0]
    assert bright - dim > 0.5


def test_an_image_that_shrinks_to_one_column_keeps_its_rows():
    ramp = torch.arange(600.0)[:, None].expand(1, 1, 600, 40)
    column = fit_square(ramp, 20, "pad", "bicubic").sum(dim=3).flatten()
    torch.testing.assert_close(column[2:-2], 30 * torch.arange(2, 18) + 14.5)
