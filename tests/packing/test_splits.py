"""What stays together when a set is packed, and when it is added to."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ROOT

import icvit
from icvit.errors import UserError

THREE = "80,10,10"


@pytest.fixture
def listing(noise):
    """Write a table, and an image for each of its paths that has none."""

    def listing(name="list.csv", **columns):
        for path in map(Path, columns["path"]):
            if not path.exists():
                np.save(path, noise(24, 24))
        with Path(name).open("w", newline="") as file:
            csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
        return name

    return listing


def paths(count, prefix=""):
    return [f"{prefix}{number}.npy" for number in range(count)]


def split_of(source):
    return dict(zip(*(source.table()[name].to_pylist() for name in ("id", "split")), strict=True))


def test_removing_an_image_moves_almost_no_other(listing, pack):
    names, labels = paths(240), list("abc" * 80)
    before = split_of(pack(listing(path=names, label=labels), split=THREE))
    for gone in (0, 100, 200):
        kept = {"path": names[:gone] + names[gone + 1 :], "label": labels[:gone] + labels[gone + 1 :]}
        assert len(split_of(pack(listing(**kept), split=THREE)).items() - before.items()) <= 4


def test_a_rare_class_reaches_every_split(listing, pack):
    table = listing(path=paths(60), label=["common"] * 50 + ["rare"] * 10)
    for seed in range(6):
        assert len(pack(table, split=THREE, seed=seed).table().group_by(["label", "split"]).aggregate([])) == 6


@pytest.mark.parametrize("options", [{}, {"tile": 12}])
def test_equal_images_share_a_split_in_any_format(options, listing, save, pack):
    listing(path=paths(30))
    for number in range(30):
        save(f"{number}.tif", np.load(f"{number}.npy"))
    copies = [f"{number}.tif" for number in range(30)]
    at_once = pack(listing(path=paths(30) + copies), split="80,0,20", **options)
    pack(listing(path=paths(30)), "grown", split="80,0,20", **options)
    grown = pack(listing(path=copies), "grown", split="80,0,20", append=True, **options)
    for splits in map(split_of, (at_once, grown)):
        assert all(splits[id.replace("tif", "npy")] == split for id, split in splits.items())
        assert list(splits.values()).count("test") == len(splits) / 5


def test_crops_of_copies_share_a_split_wherever_they_lie(listing, pack):
    listing(path=paths(20))
    copies = [shutil.copy(path, f"copy{path}") for path in paths(20)]
    table = listing(path=paths(20) + copies, x=[6] * 20 + [9] * 20, y=[8] * 40)
    splits = list(split_of(pack(table, crop=8, split="50,0,50")).values())
    assert splits[:20] == splits[20:]


def test_a_copy_in_another_stated_split_is_refused_or_skipped_but_a_blank_is_not(listing, pack):
    for name in ("blank.npy", "empty.npy"):
        np.save(name, np.zeros((24, 24), "uint16"))
    pack(listing(path=["a.npy", "b.npy", "blank.npy", "empty.npy"], split=["train", "test"] * 2), "out")
    shutil.copy("a.npy", "copy.npy")
    refusal = "copy.npy in test has the same pixels as a.npy in train"
    with pytest.raises(UserError, match=refusal):
        pack(listing(path=["copy.npy"], split=["test"]), "out", append=True)
    table = listing(path=["a.npy", "copy.npy", "b.npy"], split=["train", "test", "test"])
    with pytest.raises(UserError, match=refusal):
        pack(table)
    assert split_of(pack(table, skip_bad=True)) == {"a.npy": "train", "b.npy": "test"}


@pytest.mark.parametrize("path", ["field.npy", "./field.npy", "{}/field.npy", "link.npy", "copy.npy"])
def test_a_crop_of_a_train_field_cannot_be_appended_as_test(path, listing, pack):
    pack(listing(path=["field.npy"], x=[6], y=[6], split=["train"], group=["one"]), "out", crop=8)
    Path("link.npy").symlink_to(shutil.copy("field.npy", "copy.npy").replace("copy", "field"))
    table = listing(path=[path.format(Path.cwd())], x=[15], y=[15], split=["test"], group=["two"])
    with pytest.raises(UserError, match="in both train and test"):
        pack(table, "out", crop=8, append=True)


@pytest.mark.parametrize("split", ["train", "test"])
def test_the_same_files_cannot_be_appended_by_another_path(split, listing, pack):
    pack(listing(path=paths(3), split=["train"] * 3), "out")
    with pytest.raises(UserError, match="in the set already" if split == "train" else "in both train and test"):
        pack(listing(path=paths(3, f"{Path.cwd()}/"), split=[split] * 3), "out", append=True)


def test_a_set_of_the_first_release_is_guarded_and_can_grow(listing, pack):
    old = shutil.copytree(ROOT / "tests/release/files/shards", "old")
    options = {"channels": "dna,actin", "axes": "CYX", "append": True}
    image = icvit.ShardDataset(old, "train")[0]["image"].numpy().astype("uint16")
    np.save("copy.npy", image), np.save("new.npy", image + 1)
    with pytest.raises(UserError, match=r"same pixels as 0\.npy in train"):
        pack(listing(path=["copy.npy"], split=["test"]), old, **options)
    assert pack(listing(path=["new.npy"], split=["test"]), old, **options).count("test") == 7


@pytest.mark.parametrize(
    "names",
    [
        ["Metadata_Plate", "Metadata_Well"],
        ["plate", "well"],
        ["Plate ID", "Well Name"],
        ["Image_Metadata_PlateID", "Image_Metadata_Well"],
        ["barcode", "well_position"],
        ["plate", "Destination Well"],
        ["Plate", "Row", "Col"],
    ],
)
def test_wells_stay_whole_in_any_spelling(names, listing, pack):
    plates, columns = np.arange(60) // 30 + 1, np.arange(60) // 3 % 10 + 1
    typed = [f"{column:02d}" if number % 3 else str(column) for number, column in enumerate(columns)]
    wells = [["B"] * 60, typed] if len(names) == 3 else [[f"B{column}" for column in typed]]
    table = listing(path=paths(60), **dict(zip(names, [plates, *wells], strict=True)))
    splits = np.array(list(split_of(pack(table, split="60,20,20")).values())).reshape(20, 3)
    assert (splits == splits[:, :1]).all() and (splits == "test").sum() == 12
    assert (splits[:10] != splits[10:]).any()  # a well of another plate is another well


def test_wells_stay_whole_where_the_plate_was_a_merged_cell(listing, pack):
    table = listing(path=paths(40), plate=["p1", ""] * 20, well=[f"A{number // 2}" for number in range(40)])
    splits = list(split_of(pack(table, split="50,0,50")).values())
    assert splits[::2] == splits[1::2]


def test_rows_without_a_well_are_not_one_well(listing, pack):
    assert pack(listing(path=paths(20), well=["NA"] * 20), split=THREE).count("test") == 2


def test_appended_rows_follow_their_well(listing, pack):
    wells = [f"A{number:02d}" for number in range(20)]
    pack(listing(path=paths(20), Metadata_Plate=["1,007"] * 20, Metadata_Well=wells), "out", split=THREE)
    table = listing(path=paths(20, "more"), plate=["1007.0"] * 20, well=wells)
    splits = list(split_of(pack(table, "out", split=THREE, append=True)).values())
    assert splits[:20] == splits[20:]
    pack(listing(path=paths(2), split=["train", "test"], well=wells[:2]), "stated")
    with pytest.raises(UserError, match="keeps its wells whole"):
        pack(listing(path=["other.npy"], split=["test"], well=wells[:1]), "stated", append=True)


def test_a_well_that_is_cut_already_does_not_pull_crops_from_their_field(listing, pack):
    cells = {"path": paths(10), "y": [8] * 10, "well": ["A1"] * 10}
    pack(listing(x=[6] * 10, **cells), "out", crop=8, split="50,0,50", group="path")
    splits = list(split_of(pack(listing(x=[12] * 10, **cells), "out", crop=8, split="50,0,50", append=True)).values())
    assert splits[:10] == splits[10:]


def test_a_row_that_belongs_to_two_splits_is_refused(listing, pack):
    splits = split_of(pack(listing(path=paths(2), well=["A1", "A2"]), "out", split="50,0,50"))
    assert len(set(splits.values())) == 2
    with pytest.raises(UserError, match=r"copy\.npy belongs with both"):
        pack(listing(path=[shutil.copy("0.npy", "copy.npy")], well=["A2"]), "out", split="50,0,50", append=True)


def test_one_well_for_each_class_is_only_split_when_asked(listing, pack):
    table = listing(path=paths(40), label="abcd" * 10, well=["A1", "A2", "A3", "A4"] * 10)
    with pytest.raises(UserError, match="--group path"):
        pack(table, split=THREE)
    assert pack(table, split=THREE, group="path").count("test") == 4
