import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import textbook
import torch
from support import MICRO, assert_same_tensors, final_tensors, pack_arrays, pack_stripes

from icvit import tensorfile
from icvit.commands.embed import embed
from icvit.commands.export import export
from icvit.commands.train import pretrain
from icvit.errors import UserError
from icvit.weights.store import load_weights


def features_in(path):
    table = pq.read_table(path)
    return np.column_stack([table[name] for name in table.column_names if not name.startswith("Metadata_")])


def recorded(path):
    return json.loads(pq.read_schema(path).metadata[b"icvit"])


def test_an_export_is_the_teacher_and_describes_itself(pretrained, sources, tmp_path):
    loaded = load_weights(export(pretrained, out=tmp_path))
    assert_same_tensors(loaded.tensors, final_tensors(pretrained, "task.teacher.backbone."))
    assert [source.channels for source in loaded.description.sources] == [s.manifest.channels for s in sources]
    with pytest.raises(UserError, match="already holds other weights"):
        export(pretrained, out=tmp_path, size=24)


def test_an_export_for_another_size_gives_the_same_features_there(pretrained, tmp_path):
    resized, images = load_weights(export(pretrained, out=tmp_path, size=24)).model(), torch.randn(2, 1, 24, 24)
    assert resized.pos_embed.shape[1] == 37
    torch.testing.assert_close(resized(images), load_weights(pretrained).model()(images))


def test_weights_that_do_not_fit_are_refused_tensor_by_tensor(pretrained, tmp_path):
    loaded = load_weights(pretrained)
    loaded.tensors["stray"], loaded.tensors["norm.bias"] = loaded.tensors.pop("cls_token"), torch.zeros(3)
    with pytest.raises(UserError, match=r"(?s)cls_token: missing.*norm.bias: has shape \(3,\).*stray"):
        loaded.model()


@pytest.mark.slow
def test_damaged_and_newer_files_are_named(pretrained, tmp_path, monkeypatch):
    file = export(pretrained, out=tmp_path) / "model.safetensors"
    monkeypatch.setattr(tensorfile, "FORMAT_VERSION", 0)
    with pytest.raises(UserError, match="Upgrade icvit"):
        load_weights(tmp_path)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        load_weights(tmp_path)


def test_embeddings_are_each_channels_features_in_listing_order_with_training_statistics(data, sources, tmp_path):
    pretrained = pretrain(*MICRO, "steps=0", "data.normalize=exposure", data=data, out=tmp_path / "run")
    images = np.random.default_rng(0).normal(-20, 50, (7, 2, 16, 16)).astype(np.float32)
    plate = pack_arrays(tmp_path / "plate", images, ["vh", "vv"], well=["007"] * 7)
    out = embed("precision=fp32", "batch_size=3", weights=pretrained, data=plate.address, out=tmp_path / "e.parquet")
    weights, known = load_weights(pretrained), {channel.name: channel for channel in sources[1].manifest.channels}
    for image, row in zip(images, features_in(out), strict=True):
        for plane, name, actual in zip(image, ["vh", "vv"], row.reshape(2, -1), strict=True):
            plane = plane * float(np.sqrt((known[name].mean ** 2 + known[name].std ** 2) / np.mean(plane**2)))
            scores = torch.from_numpy((plane - known[name].mean) / known[name].std)
            tokens = textbook.vit(weights.tensors, weights.description.backbone, scores[None])
            np.testing.assert_allclose(actual, torch.cat([tokens[0], tokens[1:].mean(0)]), atol=1e-4)
    table = pq.read_table(out)
    assert table["Metadata_id"].to_pylist() == [f"{n}.npy" for n in range(7)] and "vh_0" in table.column_names
    assert table["Metadata_well"][0].as_py() == "007" and recorded(out)["stats"]["origin"] == "weights:radar"


@pytest.mark.parametrize(("channels", "dtype"), [(["x", "y"], "float32"), (["vv", "vh"], "uint8")])
def test_unknown_channels_are_never_scaled_without_a_choice(pretrained, tmp_path, channels, dtype):
    plate = pack_stripes(tmp_path / "plate", channels, dtype, (16, 16), count=10)
    with pytest.raises(UserError, match="Say how to scale them"):
        embed(weights=pretrained, data=plate.address, out=tmp_path / "e.parquet")
    results = {}
    for stats in ("data", plate.address, "per-image"):
        out = embed(f"stats={stats}", weights=pretrained, data=plate.address, out=tmp_path / f"{len(results)}.parquet")
        results[recorded(out)["stats"]["origin"]] = features_in(out)
    assert np.array_equal(results["data"], results[plate.address])
    assert not np.allclose(results["data"], results["per-image"])


def test_two_plates_that_both_fit_need_a_choice(tmp_path):
    plates = [
        pack_stripes(tmp_path / name, ["dna"], "uint8", (16, 16), 10, seed).address for seed, name in enumerate("ab")
    ]
    run = pretrain(*MICRO, "steps=0", data=plates, out=tmp_path / "run")
    with pytest.raises(UserError, match="source=a or source=b"):
        embed(weights=run, data=plates[0], out=tmp_path / "e.parquet")
    out = embed("source=b", weights=run, data=plates[0], out=tmp_path / "e.parquet")
    assert recorded(out)["stats"]["origin"] == "weights:b"


def test_a_subset_of_channels_gives_their_columns(pretrained, data, tmp_path):
    whole = pq.read_table(embed("precision=fp32", weights=pretrained, data=data[0], out=tmp_path / "a.parquet"))
    out = embed("precision=fp32", weights=pretrained, data=data[0], out=tmp_path / "b.parquet", channels=["er"])
    np.testing.assert_allclose(features_in(out), np.column_stack([whole[f"er_{n}"] for n in range(48)]), atol=1e-5)
    with pytest.raises(UserError, match="Did you mean actin"):
        embed(weights=pretrained, data=data[0], out=tmp_path / "c.parquet", channels=["actn"])


def test_embed_does_not_replace_someone_elses_table(pretrained, data, tmp_path):
    pq.write_table(pq.read_table(f"{data[0]}/index"), tmp_path / "mine.parquet")
    with pytest.raises(UserError, match="icvit did not write it"):
        embed(weights=pretrained, data=data[0], out=tmp_path / "mine.parquet")


def test_unnamed_channels_of_other_data_are_not_matched_by_chance(tmp_path):
    first, other = (
        pack_stripes(tmp_path / name, ["c0"], "uint8", (16, 16), 10, seed).address for seed, name in enumerate("ab")
    )
    run = pretrain(*MICRO, "steps=0", data=first, out=tmp_path / "run")
    assert recorded(embed(weights=run, data=first, out=tmp_path / "a.parquet"))["stats"]["origin"] == "weights:a"
    with pytest.raises(UserError, match="Say how to scale them"):
        embed(weights=run, data=other, out=tmp_path / "b.parquet")
    (tmp_path / "stats.json").write_text('{"channels": [{"name": "c0", "mean": NaN, "std": 1}]}')
    with pytest.raises(UserError, match="not finite"):
        embed(f"stats={tmp_path / 'stats.json'}", weights=run, data=other, out=tmp_path / "b.parquet")
