import io
import json
import tarfile
from pathlib import Path

import downloads
import numpy as np
import pytest
from downloads import read_csv, write_csv
from PIL import Image

from icvit.commands.shards import shards
from icvit.errors import UserError
from icvit.packing.benchmarks.jumpcp import draw_splits
from icvit.packing.sources import open_sources
from icvit.packing.survey import survey

ROOT = Path("download")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pack(format, out="out", **options):
    return shards(ROOT, out, format=format, **{"workers": 0} | options)


def column(source, name):
    return source.table()[name].to_pylist()


def assert_holds(sources, images):
    stored = {
        row["id"]: source.read(row["shard"], row["slot"], source.channel_indices(None))
        for source in sources
        for row in source.table().to_pylist()
    }
    assert stored.keys() == images.keys()
    for name, pixels in images.items():
        np.testing.assert_array_equal(stored[name], pixels, strict=True)


def test_chammi_tapes_are_cut_into_channels_and_only_train_rows_are_train():
    images, sources = downloads.write_chammi(ROOT), pack("chammi")
    assert_holds(sources, images)
    assert [(source.name, len(source.channel_names)) for source in sources] == [("Allen", 3), ("HPA", 4), ("CP", 5)]
    for source in sources:
        rows = read_csv(ROOT / source.name / "enriched_meta.csv")
        assert column(source, "id") == [row["file_path"] for row in rows]
        assert column(source, "split") == ["train" if row["train_test_split"] == "Train" else "test" for row in rows]
    assert set(column(sources[2], "meta.Plate")) == {"00", "01"}


def test_the_first_sources_of_an_interrupted_pack_do_not_pass_for_all():
    def interrupted(entries, *arguments):
        if entries[0].id.startswith("HPA"):
            raise KeyboardInterrupt
        return survey(entries, *arguments)

    downloads.write_chammi(ROOT)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("icvit.packing.pack.survey", interrupted)
        pack("chammi")
    with pytest.raises(UserError, match="did not finish"):
        open_sources("out")
    pack("chammi")
    with pytest.raises(UserError, match="another --seed"):
        pack("chammi", seed=1)
    assert len(open_sources("out")) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: {name: cell for name, cell in row.items() if name != "Plate"}, "no column Plate"),
        (lambda row: row | {"Task_one": "maybe"}, "line 2: Task_one is 'maybe'"),
        (lambda row: row | {"Task_two": "True"}, "a Train row is marked for a task"),
        (lambda row: row | {"channel_width": "15"}, "no grey tape of channels 15 pixels wide"),
        (lambda row: row | {"file_path": row["file_path"] + "x"}, "44 of the 44 images .* are missing, such as"),
    ],
)
def test_a_wrong_chammi_table_is_named(change, message):
    downloads.write_chammi(ROOT)
    table = ROOT / "CP" / "enriched_meta.csv"
    write_csv(table, [change(row) for row in read_csv(table)])
    with pytest.raises(UserError, match=message):
        pack("chammi")


def test_a_benchmark_is_neither_cut_down_nor_packed_as_a_plain_folder():
    downloads.write_chammi(ROOT)
    with pytest.raises(UserError, match="takes no --split, --skip-bad"):
        pack("chammi", skip_bad=True, split="80,10,10")
    for folder in (ROOT, ROOT / "HPA"):
        with pytest.raises(UserError, match="--format chammi"):
            open_sources([str(folder)])


def test_the_jumpcp_split_is_the_published_one():
    splits = draw_splits(10)
    assert [splits[row] for row in (2, 8, 4, 9, 1, 6, 7, 3, 0, 5)] == ["train"] * 6 + ["val"] * 2 + ["test"] * 2


@pytest.mark.parametrize("as_text", [False, True])
def test_jumpcp_keeps_its_control_class_and_drops_unlabelled_wells_after_the_split(as_text):
    images = downloads.write_jumpcp(ROOT)
    if as_text:
        lines = ["broad_sample\tpert_iname\ttarget", "BRD-1\ta\tEGFR", "BRD-2\tb\tNA", "BRD-3\tc\tEGFR", "\tDMSO\t"]
        (ROOT / "platemap_and_metadata/JUMP-Target-1_compound_metadata.tsv").write_text("\n".join(lines))
    source = pack("jumpcp")
    assert_holds([source], {name: pixels for name, pixels in images.items() if "A05" not in name})
    assert column(source, "label") == ["EGFR", "control", "NA", "EGFR"] * 10
    assert column(source, "split") == [split for row, split in enumerate(draw_splits(50)) if row % 5 != 4]


def test_so2sat_rows_keep_their_signs_and_splits_in_worker_processes():
    pytest.importorskip("h5py")
    images, source = downloads.write_so2sat(ROOT), pack("so2sat", workers=2)
    assert_holds([source], images)
    assert [source.count(split) for split in ("train", "val", "test")] == [18, 6, 9]
    assert column(source, "label")[:3] == ["compact high-rise", "large low-rise", "water"]
    (ROOT / "testing.h5").write_bytes((ROOT / "testing.h5").read_bytes()[:5000])
    with pytest.raises(UserError, match=r"testing\.h5: it is damaged"):
        pack("so2sat")
    (ROOT / "testing.h5").unlink()
    with pytest.raises(UserError, match=r"testing\.h5 is missing"):
        pack("so2sat")


def test_hpa_keeps_alpha_as_the_protein_and_splits_by_antibody():
    images, source = downloads.write_hpa(ROOT), pack("hpa")
    assert_holds([source], images)
    assert source.channel_names[3] == "protein" and column(source, "label")[1] == "Cytosol;Nucleoli"
    assert [source.count(split) for split in ("train", "val", "test")] == [32, 4, 4]
    (ROOT / "train_antibodies.txt").write_text("HPA0\r\nHPA1\r\n")
    (ROOT / "test_antibodies.txt").write_text("HPA7")
    listed = pack("hpa", "listed")
    assert dict(zip(column(listed, "group"), column(listed, "split"), strict=True)) == {
        "HPA0": "train",
        "HPA1": "train",
        "HPA7": "test",
    }


def test_chammi75_files_are_grouped_into_images_and_studies():
    images, sources = downloads.write_chammi75(ROOT), pack("chammi75")
    assert_holds(sources, images)
    assert {source.name: source.channel_names for source in sources} == {
        "hpa0018": ["nucleus", "ch2"],
        "idr0001-1ch": ["dna"],
        "idr0001-3ch": ["dna", "er_2", "er_3"],
    }
    assert column(sources[0], "split") == ["train", "train", "test"]
    table = ROOT / "CHAMMI-75_small_metadata.csv"
    rows = read_csv(table)
    write_csv(table, rows[1:])
    with pytest.raises(UserError, match="000 should have 2 channels"):
        pack("chammi75", "short")
    write_csv(table, [row | {"experiment.study": "../up"} for row in rows])
    with pytest.raises(UserError, match="cannot name a folder"):
        pack("chammi75", "escaping")


def write_tar(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))


def png(plane):
    Image.fromarray(plane).save(file := io.BytesIO(), "png")
    return file.getvalue()


def test_other_peoples_tars():
    rng, images = np.random.default_rng(0), {}
    for tar in ("cells-test-0.tar", "cells-train-0.tar"):
        members = {}
        for key in ("a.b/0", "a.b/1"):
            first, second = images[f"{tar}/{key}"] = downloads.picture(rng, (2, 5, 6), 1)
            members |= {f"{key}.c10.png": png(second), f"{key}.c2.png": png(first), f"{key}.cls": b"7\n"}
            members |= {f"{key}.json": json.dumps({"dose": 0.5}).encode(), f"{key}.pth": b"never read"}
        write_tar(ROOT / tar, members)
    source = pack("webdataset")
    assert_holds([source], images)
    assert source.channel_names == ["c2", "c10"] and column(source, "split") == ["test", "test", "train", "train"]
    assert (column(source, "label"), column(source, "meta.dose")) == (["7"] * 4, ["0.5"] * 4)
    (ROOT / tar).write_bytes((ROOT / tar).read_bytes()[: 5 * 1024])  # cut between two samples
    with pytest.raises(UserError, match=r"cells-train-0\.tar: it is cut short"):
        pack("webdataset", "cut")
