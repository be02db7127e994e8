"""timm's and transformers' models as encoders, against those libraries. The models are small, and built here."""

import json
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import timm
import torch
import transformers
from PIL import Image
from support import BASICS, DEVICES, MODEL, PRETENDING, pack_arrays, pack_stripes

import icvit
from icvit.exporting.parts import record_in
from icvit.runs.run import Run
from icvit.weights.foreign.huggingface import library_of

MEAN, STD = (0.3, 0.5, 0.6), (0.2, 0.25, 0.4)
PHOTOS = np.random.default_rng(0).integers(0, 256, (6, 3, 64, 64), dtype=np.uint8)
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 64}
SWIN = {"embed_dim": 8, "depths": [2, 1, 1, 1], "num_heads": [1, 1, 2, 2]}
PROCESSING = {"image_mean": MEAN, "image_std": STD, "do_resize": False, "do_center_crop": False}


def shaken(model):
    """Fresh biases and running statistics are 0 or 1, and would hide mistakes."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.add_(0.1 * torch.rand_like(tensor))
    return model.eval()


def save_timm(folder, name, **arguments):
    model = shaken(timm.create_model(name, pretrained_cfg_overlay={"mean": MEAN, "std": STD}, **arguments))
    timm.models._hub.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return folder


def embedded(weights, data, out, *settings, **arguments):
    table = pq.read_table(icvit.embed("precision=fp32", *settings, weights=weights, data=data, out=out, **arguments))
    return np.column_stack([table[name] for name in table.column_names if not name.startswith("Metadata_")])


def normalised(pixels):
    return (torch.as_tensor(pixels).float() - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Stored as blue, green, red."""
    return pack_arrays(tmp_path_factory.mktemp("rgb") / "photos", PHOTOS[:, ::-1], ["Blue", "Green", "Red"]).address


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return save_timm(tmp_path_factory.mktemp("resnet"), "test_resnet")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "swin_tiny_patch4_window7_224"])
def test_rgb_features_are_timms(name, device, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", not PRETENDING)  # the pretend GPU has none
    folder = save_timm(tmp_path / "model", name, **(SWIN if "swin" in name else {}))
    size = {} if "resnet" in name else {"img_size": 64}
    theirs = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0, **size).eval()
    expected = theirs(normalised(PHOTOS / 255)).detach()
    for number, address in enumerate([f"timm:local-dir:{folder}", folder]):
        found = embedded(address, photos, tmp_path / f"{number}.parquet")
        np.testing.assert_allclose(found, expected, atol=1e-4 if device == "cpu" else 2e-2)  # TF32


MODELS = {
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
    ),
    "mae": lambda: transformers.ViTMAEModel(transformers.ViTMAEConfig(**VIT, intermediate_size=32)),
    "deit without a pooler": lambda: transformers.DeiTForImageClassification(
        transformers.DeiTConfig(**VIT, intermediate_size=32)
    ),
    "clip": lambda: transformers.CLIPModel(
        transformers.CLIPConfig(
            vision_config=VIT | {"intermediate_size": 32},
            text_config={"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8},
        )
    ),
    "clip without its text half": lambda: transformers.CLIPForImageClassification(MODELS["clip"]().config),
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**VIT)),
}
POOLING = {
    "resnet": lambda model, x: model.resnet(x).pooler_output.flatten(1),
    "mae": lambda model, x: (setattr(model.config, "mask_ratio", 0.0) or model(x)).last_hidden_state[:, 0],
    "deit without a pooler": lambda model, x: model.deit(x).last_hidden_state[:, 0],
    "clip": lambda model, x: model.vision_model(x).pooler_output,
    "clip without its text half": lambda model, x: model.vision_model(x).pooler_output,
    # What its classifier reads.
    "dinov2": lambda model, x: torch.cat([model(x).pooler_output, model(x).last_hidden_state[:, 1:].mean(dim=1)], 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_rgb_features_are_transformers(name, photos, tmp_path):
    model, processor = shaken(MODELS[name]()), transformers.BitImageProcessor(**PROCESSING)
    model.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    pixels = processor([Image.fromarray(np.moveaxis(photo, 0, 2)) for photo in PHOTOS], return_tensors="pt")
    expected = POOLING[name](model, pixels["pixel_values"]).detach()
    np.testing.assert_allclose(embedded(tmp_path / "model", photos, tmp_path / "e.parquet"), expected, atol=1e-4)
    record = record_in(tmp_path / "e.parquet")
    assert (record["settings"]["input"]["size"], record["settings"]["input"]["rgb"]) == (64, True)
    assert record["stats"]["origin"] == "model"


@pytest.mark.slow
def test_a_model_that_fails_on_small_images_gets_its_own_size(photos, tmp_path):
    model = shaken(transformers.SwinModel(transformers.SwinConfig(**SWIN)))
    model.save_pretrained(tmp_path / "model")
    transformers.BitImageProcessor(**PROCESSING).save_pretrained(tmp_path / "model")
    expected = model(torch.nn.functional.interpolate(normalised(PHOTOS / 255), 224, mode="bicubic", antialias=True))
    found = embedded(tmp_path / "model", photos, tmp_path / "e.parquet")
    np.testing.assert_allclose(found, expected.pooler_output.detach(), atol=1e-4)
    with pytest.raises(icvit.UserError, match=r"Its own is input\.size=224"):
        embedded(tmp_path / "model", photos, tmp_path / "small.parquet", "input.size=64")


def test_a_vit_without_cls_sees_whole_patches(photos, tmp_path):
    config = transformers.SiglipVisionConfig(**VIT | {"patch_size": 14, "image_size": 224}, intermediate_size=8)
    transformers.SiglipVisionModel(config).save_pretrained(tmp_path / "model")
    embedded(tmp_path / "model", photos, tmp_path / "e.parquet")
    assert record_in(tmp_path / "e.parquet")["settings"]["input"]["size"] == 70


def test_a_processor_that_puts_blue_first_is_followed(photos, tmp_path):
    model, processor = shaken(MODELS["resnet"]()), transformers.MobileViTImageProcessor(**PROCESSING)
    model.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    expected = POOLING["resnet"](model, torch.tensor(PHOTOS[:, ::-1] / 255).float()).detach()
    np.testing.assert_allclose(embedded(tmp_path / "model", photos, tmp_path / "e.parquet"), expected, atol=1e-4)


def test_other_channels_are_embedded_alone_as_grey_photographs(resnet, tmp_path):
    images = PHOTOS[:, :2].astype(np.uint16) * 9
    source = pack_arrays(tmp_path / "cells", images, ["dna", "actin"]).address
    with pytest.raises(icvit.UserError, match="stats=data"):
        embedded(resnet, source, tmp_path / "e.parquet")
    scores = (images - images.mean(axis=(0, 2, 3), keepdims=True)) / images.std(axis=(0, 2, 3), keepdims=True)
    theirs = timm.create_model(f"local-dir:{resnet}", pretrained=True, num_classes=0).eval()
    expected = theirs(normalised(0.449 + 0.226 * scores.reshape(12, 1, 64, 64))).detach().reshape(6, -1)
    np.testing.assert_allclose(embedded(resnet, source, tmp_path / "e.parquet", "stats=data"), expected, atol=1e-4)
    assert "actin_0" in pq.read_schema(tmp_path / "e.parquet").names


def test_each_encoder_has_its_own_size_and_scaling(resnet, pretrained, tmp_path):
    source = pack_stripes(tmp_path / "large", ["a", "b"], "uint16", (90, 100)).address
    transformers.Dinov2Model(transformers.Dinov2Config(**VIT | {"patch_size": 14, "image_size": 518})).save_pretrained(
        stock := tmp_path / "stock"
    )
    exported = icvit.export(stock, out=tmp_path / "export", size=28)
    weights = [stock, f"{stock},input.size=42,stats=per-image", resnet, pretrained, exported]
    results = icvit.evaluate("knn", weights=weights, data=source)
    assert [result["input_size"] for result in results] == [98, 42, 96, 16, 28]
    assert [result["stats"] for result in results[:2]] == ["data", "per-image"]
    assert icvit.evaluate("knn", "input.max_size=140", weights=stock, data=source)[0]["input_size"] == 140
    with pytest.raises(icvit.UserError, match="Give seed=1 apart"):
        icvit.evaluate("knn", weights=f"{stock},seed=1", data=source)


def test_a_table_keeps_the_models_own_size_where_images_differ(resnet, tmp_path):
    """Or two plates would be embedded at two sizes."""
    source = pack_arrays(tmp_path / "cells", [PHOTOS[0], PHOTOS[1, :, :40]], ["red", "green", "blue"]).address
    embedded(resnet, source, tmp_path / "e.parquet")
    assert record_in(tmp_path / "e.parquet")["settings"]["input"]["size"] == 160


@pytest.mark.slow
def test_a_librarys_model_teaches_at_the_students_size(resnet, photos, tmp_path, capsys):
    words = ["method=distill", f"teacher={resnet}", *MODEL, *BASICS, "model.image_size=128", "model.patch_size=16"]
    run = icvit.pretrain(*words, "steps=2", data=photos, out=tmp_path / "run")
    assert "at 128 px into" in capsys.readouterr().err and 0.5 < Run(run).metrics()[-1]["loss"] < 2


def test_code_beside_a_model_never_runs(photos, tmp_path):
    MODELS["resnet"]().save_pretrained(folder := tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    assert embedded(folder, photos, tmp_path / "known.parquet").shape == (6, 16)
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(icvit.UserError, match="never runs code"):
        embedded(folder, photos, tmp_path / "unknown.parquet")
    assert not (tmp_path / "ran").exists()


def test_a_sharded_vit_of_the_hub_is_left_to_transformers(tmp_path):
    """Only its config has been fetched by then."""
    transformers.Dinov2Config(**VIT).save_pretrained(tmp_path)
    assert library_of(tmp_path) == "transformers"


def test_a_model_that_lacks_tensors_is_refused(photos, tmp_path):
    model = MODELS["resnet"]()
    model.save_pretrained(
        tmp_path / "model", state_dict={k: v for k, v in model.state_dict().items() if ".1." not in k}
    )
    with pytest.raises(icvit.UserError, match=r"lacks the tensors 'encoder\.stages"):
        embedded(tmp_path / "model", photos, tmp_path / "e.parquet")


def test_a_missing_library_is_named_with_its_command(photos, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(icvit.UserError, match=r"pip install '\.\[timm\]'"):
        embedded("timm:resnet18", photos, tmp_path / "e.parquet")
