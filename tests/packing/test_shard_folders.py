import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from filelock import FileLock
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from support import REAL_DATA, needs_real_data

from icvit.commands.inspect_shards import inspect_shards, print_shards
from icvit.commands.shards import shards
from icvit.errors import UserError
from icvit.packing import pack as packing
from icvit.packing.listings.dispatch import list_source
from icvit.packing.options import Options
from icvit.packing.sources import open_sources


@pytest.fixture
def folder(save, monkeypatch):
    """Twelve train and four test images in `set`, for shards of four."""
    monkeypatch.setattr("icvit.packing.plan.SHARD_SAMPLES", 4)
    paths = [f"{'train' if number < 12 else 'test'}/{'ab'[number % 2]}/{number}.tif" for number in range(16)]
    return {path: save(f"set/{path}") for path in paths}


def files(folder):
    paths = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def test_webdataset_reads_shuffled_shards(folder, pack):
    import webdataset

    pack("set", "out")
    tars = [str(path) for path in sorted(Path("out").glob("train-*.tar"))]
    ids = []
    for sample in webdataset.WebDataset(tars, shardshuffle=False):
        ids.append(json.loads(sample["json"])["id"])
        planes = [np.load(io.BytesIO(imagecodecs.zstd_decode(sample[f"c00{number}.npy.zst"]))) for number in range(2)]
        assert_array_equal(planes, folder[ids[-1]], strict=True)
    assert len(tars) == 3
    assert sorted(ids) == sorted(list(folder)[:12])
    assert len({id.split("/")[1] for id in ids[:6]}) == 2


def test_statistics_come_from_train_or_else_from_all(folder, pack):
    pixels = np.array(list(folder.values()), float)[:, 1]
    channel = pack("set").manifest.channels[1]
    assert_allclose([channel.mean, channel.std], [pixels[:12].mean(), pixels[:12].std()])
    shutil.rmtree("set/train")
    assert_allclose(pack("set").manifest.channels[1].mean, pixels[12:].mean())


def test_a_new_name_renames_a_set_and_no_name_keeps_it(folder, pack):
    pack("set", "out", name="first")
    assert pack("set", "out", name="second").name == pack("set", "out").name == "second"
    pack("set", "fresh", name="second")
    assert files("out") == files("fresh")


def test_workers_change_no_byte(folder, pack):
    pack("set", "one", name="set")
    shards("set", "two", name="set", workers=2)
    assert files("one") == files("two")


@pytest.mark.parametrize("interrupted_in", ["write_shard", "write_text"])
def test_an_interrupted_pack_is_no_set_and_resumes(interrupted_in, folder, pack, capsys):
    original, calls = getattr(packing, interrupted_in), iter(range(2 if interrupted_in == "write_shard" else 0))

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(packing, interrupted_in, interrupted)
        pack("set", "out")
    with pytest.raises(UserError, match="did not finish"):
        open_sources(["out"])
    pack("set", "out")
    assert ("Resuming: 2 of 4" in capsys.readouterr().err) == (interrupted_in == "write_shard")
    pack("set", "unbroken", name="out")
    assert files("out") == files("unbroken")


def test_a_set_is_never_replaced_unasked(folder, save, pack, images):
    pack("set", "out")
    Path("out/notes.txt").write_text("mine")
    before = files("out")
    pack("set", "out")
    with pytest.raises(UserError, match="another --tile"):
        pack("set", "out", tile=4)
    changed = save("set/train/a/0.tif")
    os.utime("set/train/a/0.tif", (1, 1))
    for options in ({}, {"append": True}):
        with pytest.raises(UserError, match=r"have changed.*train/a/0\.tif"):
            pack("set", "out", **options)
    assert files("out") == before
    shutil.rmtree("set/test")
    assert_array_equal(images(pack("set", "out", overwrite=True))["train/a/0.tif"], changed)
    assert not list(Path("out").rglob("test-*"))
    assert Path("out/notes.txt").exists()


def test_a_failed_overwrite_keeps_the_old_set(folder, pack):
    before = pack("set", "out").fingerprint
    Path("set/train/a/0.tif").write_bytes(b"")
    with pytest.raises(UserError, match="empty"):
        pack("set", "out", overwrite=True)
    assert open_sources(["out"])[0].fingerprint == before


def test_append_adds_new_images_and_their_statistics(folder, save, pack, images):
    pack("set", "out")
    folder["train/c/new.tif"] = save("set/train/c/new.tif")
    with pytest.raises(UserError, match="--append"):
        pack("set", "out")
    grown, fresh = pack("set", "out", append=True), pack("set")
    assert {id: image.tobytes() for id, image in images(grown).items()} == {
        id: image.tobytes() for id, image in folder.items()
    }
    assert grown.table()["row"].to_pylist() == list(range(17))
    assert_allclose(grown.manifest.channels[0].std, fresh.manifest.channels[0].std)


def test_append_keeps_a_group_in_its_split(save, pack):
    for well in range(4):
        save(f"set/{well}/first.tif")
    pack("set", "out", split="50,0,50", group="label")
    for well in range(4):
        save(f"set/{well}/second.tif")
    table = pack("set", "out", split="50,0,50", group="label", append=True).table()
    assert (len(table), len(table.group_by(["group", "split"]).aggregate([]))) == (8, 4)


def test_all_bad_files_are_reported_at_once_and_skipping_leaves_a_list(save, noise, pack):
    for name in "abc":
        save(f"set/{name}.tif", noise(1, 32, 32, dtype="uint8"))
    save("set/deep.tif", noise(3, 6, 7, dtype="uint8"))
    save("set/wide.tif", noise(1, 6, 7))
    Path("set/=1+1.tif").write_text("text")
    Image.fromarray(noise(32, 32, dtype="uint8")).save("set/cut.jpg")
    os.truncate("set/cut.jpg", 600)
    with pytest.raises(UserError) as error:
        pack("set", "out")
    for reason in (
        "deep.tif: it has 3 channels",
        "wide.tif: it holds uint16",
        "1.tif: it is in none of the formats",
        "cut.jpg: it is damaged",
    ):
        assert reason in str(error.value)
    assert not Path("out/manifest.json").exists()
    for _ in range(2):
        assert pack("set", "out", skip_bad=True).count() == 3
        listed = Path("out/skipped.csv").read_text().splitlines()
        assert sorted(line.split(",")[0] for line in listed[1:]) == [
            '"\'=1+1.tif"',
            '"cut.jpg"',
            '"deep.tif"',
            '"wide.tif"',
        ]
    save("set/wide.tif", noise(1, 6, 7, dtype="uint8"))
    assert pack("set", "out", skip_bad=True).count() == 4


def test_two_packs_cannot_share_a_folder(folder, pack):
    with FileLock("out/.lock"), pytest.raises(UserError, match="Another process"):
        pack("set", "out")


def test_images_are_cached_until_they_change(folder, save, capsys):
    first, second = open_sources(["set", "set"])
    assert (first.name, second.name, first.address) == ("set", "set-2", second.address)
    assert capsys.readouterr().err.count("Packing set") == 1
    save("set/train/a/new.tif")
    assert open_sources(["set"])[0].count() == 17


def test_a_folder_of_shard_folders_gives_each(folder, pack):
    pack("set", "all/b"), pack("set/test", "all/a")
    assert [(source.name, source.count()) for source in open_sources(["all"])] == [("a", 4), ("b", 16)]
    Path("all/b/manifest.json").unlink()
    for address in ("all", Path("all").absolute().as_uri()):
        with pytest.raises(UserError, match=r"all/b has no manifest\.json"):
            open_sources(address)


@pytest.mark.slow
@needs_real_data
def test_the_four_real_sets_pack():
    counts = {"eurosat_ms": (200, 13), "eurosat_rgb": (1600, 3), "bbbc048": (891, 3), "yeast": (735, 2)}
    sources = [shards(REAL_DATA / name / "manifest.csv", name, workers=0) for name in counts]
    assert {source.name: (source.count(), len(source.channel_names)) for source in sources} == counts


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train-000001.tar", "index/train-000001.parquet", "manifest.json"])
def test_damage_to_a_set_is_named_or_harmless(name, folder, pack, images):
    pack("set", "out")
    content, rng = Path("out", name).read_bytes(), np.random.default_rng(0)
    for trial, place in enumerate(rng.integers(len(content), size=60)):
        cut = trial < 10
        copy = shutil.copytree("out", f"copy{trial}")
        Path(copy, name).write_bytes(
            content[:place] + (b"" if cut else bytes([content[place] ^ 4]) + content[place + 1 :])
        )
        try:
            found = images(open_sources([copy])[0])
        except UserError as error:
            assert copy in str(error)
        else:
            assert not cut
            assert all(np.array_equal(found[id], image) for id, image in folder.items())


def test_inspect_counts_and_warns(save, noise, pack, capsys):
    for path in ("train/[b]/1.tif", "train/[b]/2.tif", "test/rare/3.tif"):
        image = noise(3, 6, 7)
        image[1], image[2, :3] = 5, 4095
        save(f"set/{path}", image)
    shutil.copy("set/train/[b]/1.tif", "set/test/rare/copy.tif")
    packing.pack(list_source(Path("set")), Path("out"), "set", Options(), published=True, workers=0)
    report = json.loads(json.dumps(inspect_shards("out", checksums=True), allow_nan=False))
    (source,) = report["sources"]
    assert (source["samples"], source["classes"]) == (4, {"[b]": {"train": 2}, "rare": {"test": 2}})
    assert [[copy["id"] for copy in copies] for copies in source["duplicates"]] == [
        ["train/[b]/1.tif", "test/rare/copy.tif"]
    ]
    print_shards(report)
    shown = capsys.readouterr().out
    for text in (" [b] ", "c1 is constant", "c2 is saturated: 50.0%", "more than one split", "no train samples: rare"):
        assert text in shown


def test_inspect_lists_every_damaged_sample(folder, pack):
    pack("set", "out")
    for name in ("train-000000.tar", "test-000000.tar"):
        with Path("out", name).open("r+b") as tar:
            tar.seek(530)
            tar.write(b"damage")
    with pytest.raises(UserError, match="2 samples are damaged"):
        inspect_shards("out", checksums=True)


def test_the_contact_sheet_draws_any_name(folder, pack):
    pack("set", "out", channels=r"$\oops$,b")
    inspect_shards("out", sheet="sheet.png")
    assert np.asarray(Image.open("sheet.png").convert("L")).std() > 20


@pytest.mark.slow
def test_the_command_packs_without_torch_and_exits_with_2_on_a_mistake(folder):
    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "icvit", "shards", *arguments], capture_output=True, text=True
        )

    packed, mistaken = run("set", "--out", "out", "--workers", "0"), run("set", "--out", "out", "--reduce", "maximum")
    assert (packed.returncode, mistaken.returncode) == (0, 2)
    assert "torch.nn" not in packed.stderr
    assert "is not a mode" in mistaken.stderr
    assert "Traceback" not in mistaken.stderr
