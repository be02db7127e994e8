"""Segmentation: training, scores and exports."""

import json

import numpy as np
import pytest
import tifffile
import torch
from sklearn.metrics import accuracy_score, jaccard_score
from support import DEVICES, assert_same_tensors, final_tensors
from support import icvit as run_icvit
from target_support import BANDS, SPECTRA, TRAINING, VALUES, field

import icvit
from icvit.cli.score_tables import tables
from icvit.commands.train import dry_run
from icvit.console import stdout
from icvit.errors import UserError

CPU = torch.device("cpu")


def maps_and_truth(model, source, split):
    rows, channels = source.table(split).to_pylist(), source.channel_indices(model.channels)
    predicted = [model.predict(source.read(row["shard"], row["slot"], channels)).ravel() for row in rows]
    truth = np.concatenate([source.read_target(row["shard"], row["slot"]).ravel() for row in rows])
    return np.concatenate(predicted)[truth >= 0], VALUES[truth[truth >= 0]]


@pytest.mark.parametrize("settings", [[], ["distort={slide: 0.3, pad: 5}"], ["distort={rotate: 1, warp: 1}"]])
def test_augmentation_moves_image_and_raster_together(fields, tmp_path, settings):
    request = dry_run(
        "finetune", *TRAINING, "sampling.kind=none", "augment.jitter=0", *settings, data=fields.address, out=tmp_path
    )
    method, agreement = request.build(CPU), []
    mean, std = np.array([[channel.mean, channel.std] for channel in fields.manifest.channels]).T[..., None]
    spectra = torch.tensor((SPECTRA - mean) / std).float()
    for step in range(6):
        ((batch,),) = method.batches(step)
        images = method.objective._inputs(batch)[0]
        truth = method.target.move(batch.targets, batch.views, batch.distortions, request.config.distort)
        seen = (images[:, :, None] - spectra[..., None, None]).square().sum(dim=1).argmin(dim=1)
        assert truth.shape == (8, 16, 16) and (truth >= 0).any(dim=(1, 2)).all()
        agreement.append((seen == truth)[truth >= 0])
    # Only interpolated images have pixels between two classes.
    assert torch.cat(agreement).float().mean() >= (0.95 if "rotate" in str(settings) else 1)


def test_scores_are_those_of_the_maps_and_edges_are_finer_than_a_patch(segmenter, fields):
    (result,) = icvit.evaluate("accuracy", "precision=fp32", "partial=nir,swir", weights=segmenter, data=fields.address)
    predicted, truth = maps_and_truth(icvit.load(segmenter, "precision=fp32"), fields, "test")
    ious = jaccard_score(truth, predicted, average=None)
    assert [scores["iou"] for scores in result["per_class"].values()] == pytest.approx(ious.tolist())
    assert (result["miou"], result["accuracy"]) == pytest.approx((ious.mean(), accuracy_score(truth, predicted)))
    assert result["classes"] == ["3", "7", "20"] and result["pixels"] == len(truth)
    assert result["miou"] > 0.9 and result["partial"]["miou"] > 0.8  # a class for each patch would give 0.6
    with stdout.capture() as shown:
        stdout.print(*tables("accuracy", [result]))
    assert f"{result['miou']:.1%}" in shown.get() and "IoU by class" in shown.get()


def test_every_subset_of_the_bands_is_scored(segmenter, fields):
    (result,) = icvit.evaluate("subsets", weights=segmenter, data=fields.address, split="val")
    (alone,) = icvit.evaluate("accuracy", weights=segmenter, data=fields.address, split="val", channels=["nir"])
    assert len(result["subsets"]) == 7 and {"channels": ["nir"], "score": alone["miou"]} in result["subsets"]


def test_frozen_encoders_are_compared_on_pixels(segmenter, fields):
    settings = "folds=3", "fractions=0.5", "precision=fp32"
    tokens, pixels = icvit.evaluate(
        "linear", *settings, weights=["random,model.width=24,model.depth=1", "intensity"], data=fields.address
    )
    assert pixels["miou"] > 0.99 > tokens["miou"] > 0.25 and pixels["samples"] == 11
    assert tokens["difference"]["verdict"] == "worse" and pixels["miou_interval"][0] > 0.98
    assert pixels["few_shot"][0]["miou"] > 0.99
    with pytest.raises(UserError, match="Use `eval linear`"):
        icvit.evaluate("knn", weights="intensity", data=fields.address)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", ["dcvit", "dichavit", "early-fusion"])
def test_other_encoders_learn_maps_too(fields, tmp_path, preset, device):
    run = icvit.finetune(preset, *TRAINING, "steps=25", "loss.balance=true", data=fields.address, out=tmp_path / "run")
    image, labels = field(100, (30, 45))
    assert (icvit.load(run).to(device).predict(image) == labels).mean() > 0.8


def test_a_step_does_not_depend_on_how_it_is_split(fields, tmp_path):
    settings = *TRAINING, "steps=3", "group_size=2", "precision=fp64", "keep=last", "eval_every=0"
    runs = [icvit.finetune(*settings, f"accumulate={n}", data=fields.address, out=tmp_path / str(n)) for n in (1, 4)]
    assert_same_tensors(*(final_tensors(run, "model.") for run in runs), tolerance=1e-6)


@pytest.mark.parametrize("setting", ["augment.area=0.5,1", "mix.strength=1", "masking.enabled=true"])
def test_settings_that_would_break_the_truth_are_refused(fields, tmp_path, setting):
    with pytest.raises(UserError, match=f"{setting.partition('=')[0]}=.* does not suit pixel classes"):
        dry_run("finetune", *TRAINING, setting, data=fields.address, out=tmp_path)


def test_kinds_of_target_are_not_mixed(fields, areas, segmenter, sources, tmp_path):
    with pytest.raises(UserError, match=r"one kind of target, and fields has the raster .* areas has the number"):
        dry_run("finetune", *TRAINING, data=[fields.address, areas.address], out=tmp_path)
    plain = icvit.shards(f"{fields.address}-raw/list.csv", tmp_path / "plain", channels=BANDS, axes="CYX", workers=1)
    with pytest.raises(UserError, match="lacks what the model predicts"):
        icvit.evaluate("accuracy", weights=segmenter, data=plain.address)


def test_no_class_is_lost_to_the_rows_that_are_held_out(tmp_path, capsys):
    image, labels = field(0, (64, 64))
    rare = [(0, 0), (16, 32), (32, 16), (48, 48), (48, 0), (0, 48)]  # a small field each, in a tile of its own
    for value, (y, x) in enumerate(rare, start=21):
        labels[y : y + 4, x : x + 4] = value
    np.save(tmp_path / "scene.npy", image)
    np.save(tmp_path / "other.npy", field(1, (16, 16))[0])
    tifffile.imwrite(tmp_path / "labels.tif", labels)
    tifffile.imwrite(tmp_path / "other.tif", np.full((16, 16), 99, np.uint8))
    (tmp_path / "list.csv").write_text("path,mask,split\nscene.npy,labels.tif,train\nother.npy,other.tif,test")
    source = icvit.shards(tmp_path / "list.csv", tmp_path / "set", axes="CYX", target="mask", classes=True, tile=16)
    for seed in range(4):
        method = dry_run("finetune", *TRAINING, f"seed={seed}", data=source.address, out=tmp_path / "run").build(CPU)
        assert {f"scene.npy#y{y}x{x}" for y, x in rare} <= set(method.train[0]["id"].to_pylist())
        assert len(method.validation[0])
    assert "has the class '99'" in capsys.readouterr().err


def test_a_single_scene_holds_out_some_of_its_tiles(tmp_path):
    image, labels = field(0, (64, 64))
    np.save(tmp_path / "scene.npy", image)
    tifffile.imwrite(tmp_path / "labels.tif", labels)
    (tmp_path / "list.csv").write_text("path,mask\nscene.npy,labels.tif")
    whole, tiled = (
        icvit.shards(tmp_path / "list.csv", tmp_path / str(tile), axes="CYX", target="mask", classes=True, tile=tile)
        for tile in (None, 16)
    )
    method = dry_run("finetune", *TRAINING, data=tiled.address, out=tmp_path / "run").build(CPU)
    assert len(method.train[0]) + len(method.validation[0]) == 16 and 2 <= len(method.validation[0]) <= 4
    with pytest.raises(UserError, match="--tile"):
        dry_run("finetune", *TRAINING, data=whole.address, out=tmp_path / "run")


@pytest.mark.slow
def test_onnx_gives_the_logits_of_every_pixel_and_the_card_says_so(segmenter, fields, tmp_path):
    pytest.importorskip("onnxruntime")
    (score,) = icvit.evaluate("accuracy", weights=segmenter, data=fields.address)
    card = (icvit.export(segmenter, out=tmp_path, format="onnx") / "README.md").read_text()
    assert "image-segmentation" in card and "pixel classes" in card and f"{score['miou']:.1%}" in card
    scope = {"FOLDER": tmp_path, "raw": np.stack([field(seed, (16, 16))[0] for seed in range(3)])}
    exec(card.split("```python")[1].split("```")[0], scope)
    expected = icvit.load(segmenter, "precision=fp32").predict(scope["raw"])
    assert np.array_equal(VALUES[scope["logits"].argmax(axis=1)], expected)
    _, fewer = scope["session"].run(None, {"images": scope["images"][:1, [2]], "channels": np.array([2])})
    alone = icvit.load(segmenter, "precision=fp32", channels=["swir"]).predict(scope["raw"][0, [2]])
    assert np.array_equal(VALUES[fewer[0].argmax(axis=0)], alone)


def test_the_report_shows_maps_beside_the_truth(segmenter, fields, tmp_path):
    icvit.evaluate("accuracy", weights=segmenter, data=fields.address)
    page = icvit.report(segmenter, out=tmp_path / "page.html").read_text()
    assert page.count('alt="Truth"') == page.count('alt="Prediction"') == 4
    assert "IoU by class" in page and "mIoU on fields" in page


@pytest.mark.slow
def test_two_processes_give_the_same_scores(segmenter, fields):
    words = "eval", "accuracy", "precision=fp32", "--weights", segmenter, "--data", fields.address, "--json"
    (alone,) = icvit.evaluate("accuracy", "precision=fp32", weights=segmenter, data=fields.address)
    assert json.loads(run_icvit(*words, processes=2).stdout)["confusion"] == alone["confusion"]


@pytest.mark.slow
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_stock_models_grid_lies_as_the_image_does(fields, tmp_path, library):
    """A grid that was turned or shifted would leave the probe at chance, about 0.2."""
    if library == "timm":
        timm, shape = pytest.importorskip("timm"), {"patch_size": 2, "img_size": 16, "depth": 1}
        model = timm.create_model("test_vit", pretrained_cfg_overlay={"input_size": (3, 16, 16)}, **shape)
        timm.models._hub.save_for_hf(model, tmp_path, model_args=shape, safe_serialization=True)
    else:
        transformers = pytest.importorskip("transformers")
        shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2, "image_size": 16}
        transformers.DeiTModel(transformers.DeiTConfig(**shape, intermediate_size=16)).save_pretrained(tmp_path)
    address = f"timm:local-dir:{tmp_path}" if library == "timm" else f"transformers:{tmp_path}"
    (result,) = icvit.evaluate("linear", "input.size=16", weights=address, data=fields.address)
    assert result["miou"] > 0.7
