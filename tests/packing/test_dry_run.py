import shutil
from pathlib import Path

import numpy as np
import pytest

from icvit.cli import program
from icvit.commands import preview_shards
from icvit.commands.inspect_shards import inspect_shards
from icvit.commands.shards import shards
from icvit.errors import UserError


def dry_run(source, out=None, **options):
    before = sorted(Path().rglob("*"))
    (found,) = shards(source, out, dry_run=True, **options)["sources"]
    assert sorted(Path().rglob("*")) == before
    return found


def test_a_dry_run_says_what_packing_does(save, noise, pack):
    for number in range(20):
        save(f"set/{'ab'[number % 2]}/{number}.tif", noise(3, 40, 50))
    found = dry_run("set", "out", split="60,20,20", channels="c2,c0")
    pack("set", "out", split="60,20,20", channels="c2,c0")
    (packed,) = inspect_shards("out")["sources"]
    assert all(found[key] == packed[key] for key in ("samples", "splits", "classes", "height", "width", "dtype"))
    assert (found["channels"], found["estimated"]) == (["c2", "c0"], False)
    assert found["bytes"] == pytest.approx(packed["bytes"], rel=0.15)


def test_it_shows_what_is_left_out_and_why(save, noise, capsys):
    image = noise(2, 8, 16)
    image[:, :, :8] = 7
    save("set/train/[b]/half.tif", image), save("set/test/[b]/other.tif", noise(2, 8, 8))
    save("set/test/[b]/thumbnail.tif"), save("set/test/[b]/deep.tif", noise(3, 8, 8))
    program.main(["shards", "set", "--tile", "8", "--dry-run"], "icvit", standalone_mode=False)
    shown = "".join(capsys.readouterr())
    for text in ("3 images would become 2 samples", " [b] ", "1 empty tiles", "1 thumbnails", "deep.tif: it has 3"):
        assert text in shown


def test_of_many_images_it_opens_a_few(save, noise, monkeypatch):
    monkeypatch.setattr(preview_shards, "SECONDS", 0)
    save("set/0.tif", noise(2, 8, 12))
    for number in range(1, 300):
        shutil.copy("set/0.tif", f"set/{number}.tif")
    found = dry_run("set", tile=4)
    assert [found[key] for key in ("images", "examined", "samples", "estimated")] == [300, 8, 1800, True]


def test_it_knows_the_set_that_is_there(save, pack):
    save("set/a.tif")
    pack("set", "out")
    assert dry_run("set", "out")["images"] == 0
    save("set/b.tif")
    for options, message in (({}, "--append"), ({"tile": 4}, "another --tile")):
        with pytest.raises(UserError, match=message):
            dry_run("set", "out", **options)
    assert [dry_run("set", "out", **{mode: True})["images"] for mode in ("append", "overwrite")] == [1, 2]


def test_it_refuses_the_listings_and_folders_that_packing_does(save, pack):
    save("a.tif")
    Path("twice.csv").write_text("path\na.tif\na.tif\n")
    pack("a.tif", "cut")
    Path("cut/manifest.json").unlink()
    for source, out, message in (("twice.csv", "out", "listed twice"), ("a.tif", "cut", "holds shards but no")):
        for run in (dry_run, pack):
            with pytest.raises(UserError, match=message):
                run(source, out)
    with pytest.raises(UserError, match=r"a\.tif is a file"):
        dry_run("a.tif", "a.tif/out")


def test_images_that_were_skipped_are_listed_and_not_refused(save, pack, capsys):
    save("set/a.tif")
    Path("set/b.tif").write_bytes(b"")
    pack("set", "out", skip_bad=True)
    program.main(["shards", "set", "--out", "out", "--skip-bad", "--dry-run"], "icvit", standalone_mode=False)
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("out would gain no sample", "b.tif: it is empty", "Nothing was written"))


def test_it_counts_objects_and_refuses_what_packing_would(save, noise):
    mask = np.zeros((20, 20), np.uint16)
    mask[2:5, 2:5], mask[10:14, 9:12] = 1, 2
    save("field.tif", noise(2, 20, 20)), save("mask.tif", mask)
    Path("fields.csv").write_text("path,mask\nfield.tif,mask.tif\n")
    found = dry_run("fields.csv", objects="mask", crop=6, target="area")
    assert (found["samples"], found["target"]) == (2, {"kind": "number", "column": "area"})
    save("stack.tif", noise(3, 6, 7), "ZYX")
    with pytest.raises(UserError, match="--reduce"):
        dry_run("stack.tif")
    with pytest.raises(UserError, match="--out"):
        shards("stack.tif")
