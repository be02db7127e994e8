"""A score is refused unless the model is new to its rows, and the groups and classes can support it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import BASICS, MICRO, MODEL, ROOT, pack_arrays

import icvit
from icvit.data.labels import train_and_validation
from icvit.errors import UserError
from icvit.evaluation.config import EvalConfig
from icvit.evaluation.partitions import build_problem
from icvit.targets.train_labels import TrainLabels
from icvit.weights.learned_images import LearnedImages
from icvit.weights.store import load_weights

QUICK = [*MODEL, *BASICS, "steps=1"]
PROTOCOLS = ["knn", "linear", "accuracy", "subsets"]
IMAGES = np.random.default_rng(0).integers(4096, size=(60, 2, 16, 16), dtype=np.uint16)
LABELS = ["a", "b"] * 30
SPLITS = ["train"] * 40 + ["test"] * 20
OLD = ROOT / "tests/release/files"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def packed(name, images=IMAGES, channels=("dna", "actin"), **columns):
    return pack_arrays(Path(name), images, list(channels), **{"label": LABELS, "split": SPLITS} | columns)


def score(protocol, weights, source, *settings, **options):
    quick = ("linear.steps=2", "workers=0")
    return icvit.evaluate(protocol, *quick, *settings, weights=weights, data=source.address, **options)[0]


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return packed(tmp_path_factory.mktemp("own") / "own")


@pytest.fixture(scope="module")
def model(own, tmp_path_factory):
    return icvit.finetune(*QUICK, "keep=last", data=own.address, out=tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_one_learned_image_among_the_test_rows_is_refused(protocol, model, own):
    assert score(protocol, model, own)["samples"] == 20
    resplit = packed("resplit", IMAGES[[*range(1, 60), 0]], path=[f"other{number}.npy" for number in range(60)])
    with pytest.raises(UserError, match=r"labels of 1 of the 20 test rows of resplit, such as 'other59\.npy'"):
        score(protocol, model, resplit)


@pytest.mark.parametrize("channels", [("actin", "dna"), ("actin",), ("dna", "actin", "er")])
def test_learned_images_are_known_with_other_channels(channels, model):
    planes = {"dna": IMAGES[::-1, 0], "actin": IMAGES[::-1, 1], "er": IMAGES[::-1, 0] + 1}
    source = packed("other", np.stack([planes[name] for name in channels], axis=1), channels)
    with pytest.raises(UserError, match="labels of 20 of the 20 test rows"):
        score("accuracy", model, source, channels=["actin"])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_learned_images_are_known_in_a_wider_type(dtype, model):
    with pytest.raises(UserError, match="labels of 20 of the 20 test rows"):
        score("accuracy", model, packed("other", IMAGES[::-1].astype(dtype)))


@pytest.mark.parametrize("learned_tile", [8, None])
def test_other_tiles_of_a_learned_file_are_refused(learned_tile):
    for name, splits, tile in (("then", SPLITS, learned_tile), ("now", SPLITS[::-1], 12)):
        packed(f"whole-{name}", split=splits)
        shutil.copy(f"whole-{name}-raw/manifest.csv", table := f"whole-then-raw/{name}.csv")
        source = icvit.shards(table, name, axes="CYX", tile=tile, workers=0)
    with pytest.raises(UserError, match="has learned the labels"):
        score("accuracy", icvit.finetune(*QUICK, "keep=last", data="then", out="run"), source)


def test_the_memory_outlasts_export_and_further_training(model):
    fresh, resplit = packed("fresh", IMAGES + 1), packed("resplit", IMAGES[::-1])
    exported = icvit.export(model, out="export")
    further = icvit.finetune(*QUICK, "keep=last", data=fresh.address, weights=exported, out="further")
    backbone = icvit.pretrain(*MICRO, "steps=0", "eval_every=0", data=fresh.address, weights=further, out="backbone")
    for weights in (exported, further, backbone):
        assert score("knn", weights, fresh)["samples"] == 20
        with pytest.raises(UserError, match="has learned the labels"):
            score("knn", weights, resplit)


def test_folds_are_refused_after_an_append_but_not_on_new_images(model):
    packed("grown")
    np.save("grown-raw/new.npy", IMAGES[0] + 1)
    Path("grown-raw/more.csv").write_text("path,label,split\nnew.npy,a,train")
    grown = icvit.shards("grown-raw/more.csv", "grown", channels="dna,actin", axes="CYX", append=True, workers=0)
    for setting in ("folds=3", "fractions=0.5"):
        with pytest.raises(UserError, match="labels of 40 of the 41 rows for folds and fractions"):
            score("knn", model, grown, setting)
    assert score("knn", model, packed("fresh", IMAGES + 1), "folds=3")["samples"] == 40


@pytest.mark.parametrize("protocol", ["knn", "accuracy"])
def test_without_val_the_rows_that_the_run_held_out_are_scored(protocol, model, own):
    best = icvit.finetune(*QUICK, "keep=best", "seed=3", data=own.address, out="best")
    assert score(protocol, best, own, split="val")["samples"] == 8
    with pytest.raises(UserError, match="trained on all of its train"):
        score(protocol, model, own, split="val")


def test_a_million_images_are_remembered_in_8_megabytes():
    memory = LearnedImages(np.unique(np.random.default_rng(0).integers(2**64, size=10**6, dtype=np.uint64)))
    text = memory.to_text()
    assert len(text) < 8e6 and (LearnedImages.from_text(text).digests == memory.digests).all()


def test_weights_of_the_first_release_are_guarded_without_a_memory():
    old = icvit.ShardDataset(shutil.copytree(OLD / "shards", "shards"))
    run, export = (shutil.copytree(OLD / name, name) for name in ("finetuning", "finetuned"))
    assert load_weights(export).memory is None
    images, labels = np.stack([sample["image"] for sample in old]).astype("uint16"), old.rows["label"].to_pylist()
    pack_arrays(Path("listed"), images, ["dna", "actin"], label=labels)
    options = {"channels": "dna,actin", "axes": "CYX", "workers": 0}
    resplit = icvit.shards("listed-raw/manifest.csv", "resplit", split="60,20,20", seed=1, **options)
    with pytest.raises(UserError, match="has learned the labels"):  # a run says where its set lay
        score("accuracy", run, resplit)
    with pytest.raises(UserError, match="too old to remember"):
        score("accuracy", export, resplit)
    np.save("new.npy", images[0] + 1)
    Path("more.csv").write_text("path,label,split\nnew.npy,flat,train")
    grown = icvit.shards("more.csv", "shards", append=True, **options)
    assert score("accuracy", export, grown)["samples"] == 6
    with pytest.raises(UserError, match="labels of 18 of the 25 rows"):
        score("knn", export, grown, "folds=3")


@pytest.mark.parametrize("affordable", [0, 2**32])
def test_what_is_learned_from_shards_of_the_first_release_is_remembered(affordable, monkeypatch):
    monkeypatch.setattr("icvit.weights.learned_images.MOST_READ_BYTES", affordable)
    old = icvit.ShardDataset(OLD / "shards", "train")
    source = packed(
        "new", np.stack([old[0]["image"], old[1]["image"] + 1]).astype("uint16"), label="ab", split=SPLITS[:2]
    )
    memory = LearnedImages.of(old.source, old.rows)
    assert memory.knows(source, source.identified_table(), {"dna", "actin"}).tolist() == [True, False]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_protocol_keeps_the_same_rule(protocol, model):
    plates, wells = ["p1", "p2"] * 30, [f"A{number // 4}" for number in range(60)]
    source = packed("plates", IMAGES + 1, Metadata_Plate=plates, Metadata_Well=wells)
    with pytest.raises(UserError, match="'p1' of plates is in both train and test"):
        score(protocol, model, source, "group=plate")
    assert score(protocol, model, source, "group=plate,well")["resampled"] == "groups"
    with pytest.raises(UserError, match="all have the class 'a'"):
        score(protocol, model, packed("one", IMAGES + 1, label=LABELS[:40] + ["a"] * 20))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_stated_splits_that_cut_wells_of_one_class_are_scored_only_when_asked(protocol, model):
    source = packed("cut", IMAGES + 1, plate=["p1"] * 60, well=[f"A{number % 6}" for number in range(60)])
    with pytest.raises(UserError, match="share the well 'p1/a4'"):
        score(protocol, model, source)
    assert score(protocol, model, source, "group=path")["samples"] == 20


def test_wells_may_be_cut_by_stated_groups_or_where_they_mix_the_classes(pretrained):
    wells = [f"A{number % 6}" for number in range(60)]
    source = packed("cut", well=wells)
    for part in build_problem(source, "val", EvalConfig(folds=3), chooses=False).partitions:
        assert not {wells[row] for row in part.train} & {wells[row] for row in part.scored}
    within = icvit.shards("cut-raw/manifest.csv", "within", axes="CYX", group="path", workers=0)
    for source in (within, packed("sites", well=wells, group=range(60)), packed("mixed", well=["A1", "A2", "A3"] * 20)):
        assert score("knn", pretrained, source)["samples"] == 20


def test_equal_images_on_both_sides_of_an_old_set_are_refused(pretrained, monkeypatch):
    monkeypatch.setattr("icvit.packing.splits.Splits.copies", lambda *_: {})
    source = packed("old", IMAGES[[*range(59), 0]])
    for index in Path("old/index").glob("*.parquet"):
        pq.write_table(pq.read_table(index).drop_columns(["digests", "files"]), index)
    with pytest.raises(UserError, match=r"0\.npy in train and 59\.npy in test have equal pixels"):
        score("knn", pretrained, source)


def test_a_class_on_one_plate_is_refused_by_name_in_folds(pretrained):
    plates = [f"p{number % 3}" for number in range(60)]
    source = packed(
        "plates", label=["rare" if number % 6 == 0 else LABELS[number] for number in range(60)], plate=plates
    )
    with pytest.raises(UserError, match="class 'rare' in one plate only"):
        score("knn", pretrained, source, "group=plate", "folds=3")


def test_a_probe_is_chosen_in_folds_where_each_class_has_two_groups(pretrained):
    source = packed("fields", split=["train"] * 60, group=[number % 4 for number in range(60)])
    assert score("linear", pretrained, source, "folds=2")["samples"] == 60


def test_too_few_groups_give_no_interval(pretrained):
    source = packed("plates", plate=SPLITS)
    assert score("knn", pretrained, source)["interval"]
    assert score("knn", pretrained, source, "group=plate")["interval"] is None
    assert score("knn", pretrained, packed("few", split=["train"] * 56 + ["test"] * 4))["interval"] is None


@pytest.mark.parametrize("seed", range(3))
def test_held_out_rows_and_folds_keep_wells_and_copies_together(seed):
    kinds = np.r_[np.arange(48), np.arange(0, 48, 4)]  # twelve wells of four, then a copy from each under no well
    wells = [f"B{kind // 4:02d}" for kind in range(48)] + [""] * 12
    source = packed("wells", IMAGES[kinds], label=kinds // 4 % 2, split=["train"] * 60, Well=wells)
    parts = [train_and_validation(source, seed)[1]["row"].to_numpy()]
    parts += [
        part.scored for part in build_problem(source, "val", EvalConfig(folds=3, seed=seed), chooses=False).partitions
    ]
    for rows in parts:
        assert set(np.bincount(kinds[rows] // 4)) == {0, 5} and set(kinds[rows] // 4 % 2) == {0, 1}


def test_a_run_of_the_first_release_resumes_on_the_rows_that_it_had(own, monkeypatch):
    trained_on = []
    monkeypatch.setattr(
        "icvit.targets.base.TrainLabels", lambda *given: trained_on.append(given[1]) or TrainLabels(*given)
    )
    run = icvit.finetune(*QUICK, data=own.address, out="run")
    record = json.loads((run / "run.json").read_text())
    del record["hold_out"]
    (run / "run.json").write_text(json.dumps(record))
    shutil.rmtree(run / "checkpoints")
    icvit.finetune(*QUICK, data=own.address, out="run")
    new, old = (sorted(set(range(40)) - set(rows["row"].to_pylist())) for rows in trained_on)
    assert new != old == [0, 4, 11, 19, 23, 28, 29, 30]  # what the first release's code holds out


def test_the_feature_cache_keeps_to_its_budget(pretrained, own, monkeypatch):
    monkeypatch.setenv("ICVIT_CACHE", "cache")
    score("knn", pretrained, own)
    size = sum(path.stat().st_size for path in Path("cache/features").iterdir())
    monkeypatch.setenv("ICVIT_CACHE_GB", str(1.5 * size / 1e9))
    first = set(Path("cache/features").iterdir())
    score("knn", pretrained, own, "input.size=8")
    kept = set(Path("cache/features").iterdir())
    assert len(kept - first) == 2 and sum(path.stat().st_size for path in kept) <= 1.5 * size
