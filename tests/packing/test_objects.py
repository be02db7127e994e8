import csv
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from support import REAL_DATA, needs_real_data

from icvit.errors import UserError
from icvit.packing import masks, plan, reader

OBJECTS = {"objects": "mask", "crop": 8}


def some_objects():
    """In two corners and in the middle, where two touch and one is a ring around another."""
    mask = np.zeros((30, 40), np.uint32)
    mask[:2, :3], mask[27:, 37:], mask[10:15, 10:15], mask[11:13, 15:18] = 7, 4_000_000_000, 70_000, 2
    mask[11:14, 11:14] = 5
    return mask


@pytest.fixture
def fields(save, noise):
    """Write fields.csv with a field for each mask, and return their pixels."""

    def fields(*each, **columns):
        pixels = [save(f"{n}.tif", noise(2, 30, 40)) for n in range(len(each))]
        for n, mask in enumerate(each):
            save(f"{n}m.tif", mask)
        table = {"path": [f"{n}.tif" for n in range(len(each))], "Mask": [f"{n}m.tif" for n in range(len(each))]}
        with Path("fields.csv").open("w", newline="") as file:
            csv.writer(file).writerows([[*table, *columns], *zip(*table.values(), *columns.values(), strict=True)])
        return pixels

    return fields


@pytest.mark.parametrize("blank", [None, "neighbours", "outside"])
def test_each_object_is_a_sample_around_its_centroid(fields, pack, images, blank, monkeypatch):
    monkeypatch.setattr(masks, "PIXELS_AT_A_TIME", 12 * 40)  # strips cut through objects
    mask = some_objects()
    pixels, _ = fields(mask, mask * 0, well=["B02", "B03"], x=["1.5", "9"])
    source = pack("fields.csv", **OBJECTS, blank=blank)
    rows = source.table().to_pylist()
    assert [row["meta.object"] for row in rows] == ["2", "5", "7", "70000", "4000000000"]
    assert [row["meta.edge"] for row in rows] == ["false", "false", "true", "false", "true"]
    for row, image in zip(rows, images(source).values(), strict=True):
        own = mask == int(row["meta.object"])
        y, x = ndimage.center_of_mass(own)
        assert [float(row[f"meta.{name}"]) for name in ("y", "x", "area")] == pytest.approx([y, x, own.sum()])
        shown = {None: True, "neighbours": own | (mask == 0), "outside": own}[blank]
        top, left = int(y + 0.5), int(x + 0.5)
        expected = np.pad(pixels * shown, [(0, 0), (4, 4), (4, 4)])[:, top : top + 8, left : left + 8]
        np.testing.assert_array_equal(image, expected)
        assert (row["meta.well"], row["meta.field_x"], row["group"]) == ("B02", "1.5", "0.tif")


def test_padding_is_missing_where_the_set_can_say_so_and_a_target_is_cut_alike(fields, pack):
    fields(some_objects())
    source = pack("fields.csv", **OBJECTS, nodata=9999, target="mask", binary=True)
    corner = source.table().to_pylist()[2]
    target = source.read_target(corner["shard"], corner["slot"])
    np.testing.assert_array_equal(np.isnan(source.read_valid(corner["shard"], corner["slot"], [1])[0]), target < 0)
    assert (target == 1).sum() == 6 and (target < 0).sum() == 64 - 25
    assert pack("fields.csv", **OBJECTS, target="area").table()["target"].to_pylist() == [6, 9, 6, 16, 9]


def test_each_field_is_read_once_and_stays_in_one_split(fields, pack, monkeypatch):
    fields(*[some_objects()] * 12)
    reads, read = Counter(), reader.Image.read
    monkeypatch.setattr(reader.Image, "read", lambda *given: reads.update([given[0]._layers[0].origin]) or read(*given))
    monkeypatch.setattr(plan, "SHARD_SAMPLES", 12)
    source = pack("fields.csv", **OBJECTS, split="70,0,30")
    assert len(reads) == 24 and set(reads.values()) == {1} and source.count() == 60 and len(source.manifest.shards) > 3
    assert len(source.table().group_by(["group", "split"]).aggregate([])) == 12


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        ((some_objects() > 0).astype("u1"), "binary mask"),
        ((some_objects() == 5).astype("u1") * 255, "binary mask"),
        (some_objects()[::2, ::2], "15 x 20 pixels and .* has 30 x 40"),
        (some_objects().astype("f4") / 2, "fractions"),
        (np.stack([some_objects(), some_objects() // 2, some_objects()]), "not a picture in colours"),
    ],
)
def test_a_mask_that_is_no_label_image_of_its_field_is_refused(fields, pack, mask, cause):
    fields(mask, some_objects(), (some_objects() == 5).astype("u1"))
    with pytest.raises(UserError, match=f"0m.tif: .*{cause}"):
        pack("fields.csv", **OBJECTS)
    assert pack("fields.csv", **OBJECTS, skip_bad=True).count() == 6


def test_a_jpeg_or_cellposes_pickle_is_no_mask(fields, pack):
    fields(some_objects())
    Image.fromarray(some_objects().astype("u1")).save("m.jpg")
    np.save("m_seg.npy", {"masks": some_objects()})
    for name, cause in {"m.jpg": "JPEG changes", "m_seg.npy": "it is Cellpose's pickle"}.items():
        Path("fields.csv").write_text(f"path,mask\n0.tif,{name}\n")
        with pytest.raises(UserError, match=f"{name}: {cause}"):
            pack("fields.csv", **OBJECTS)


def test_a_changed_mask_is_noticed(fields, pack, save):
    fields(some_objects())
    assert pack("fields.csv", "out", **OBJECTS).fingerprint == pack("fields.csv", "out", **OBJECTS).fingerprint
    save("0m.tif", some_objects())
    with pytest.raises(UserError, match="have changed"):
        pack("fields.csv", "out", **OBJECTS)


@pytest.mark.slow
@needs_real_data
def test_bbbc037_has_as_many_samples_as_its_masks_have_objects(pack):
    table = REAL_DATA / "bbbc037" / "fields.csv"
    counted = sum(int(row["masked"]) for row in csv.DictReader(table.read_text().splitlines()))
    assert pack(table, objects="mask", crop=16).count() == counted


@pytest.fixture
def joined(fields, pack):
    fields(*[some_objects()] * 3, Metadata_Plate=["007", "007", "1E05"], Metadata_Well=["A01", "B10", "a1"])

    def joined(text, **options):
        Path("map.csv").write_text(text, encoding="utf-8")
        return pack("fields.csv", join="map.csv", **options).table()

    return joined


@pytest.mark.parametrize(
    "text",
    [
        "plate,well,drug\n007,A1,007\n007,b10,NA\n1E05,A01,1E05\n7,A1,other\n100000,A1,other\n",
        "\ufeffRun 4\r\n\r\nWell Position;Plate ID;drug\r\n a-01 ;007;007\r\nB 10;007;NA\r\n;;\r\nA001;1E05;1E05\r\n",
        "Barcode\tRow\tColumn\tdrug\n007\tA\t1\t007\n007\t2\t10\tNA\n1E05\ta\t01\t1E05\n",
        "path,drug\n2.tif,1E05\n1.tif,NA\n0.tif,007\n",
    ],
)
def test_a_plate_map_is_joined_however_its_wells_are_typed(joined, text):
    rows = joined(text)
    assert rows["meta.drug"].to_pylist() == ["007", "NA", "1E05"]
    assert [name for name in rows.column_names if name.startswith("meta.")][3:] == ["meta.drug"]


def test_a_plate_map_may_be_drawn_as_grids(joined):
    top = ",".join(map(str, range(1, 11)))
    rows = joined(f",{top}\nA,DMSO,x\nB{',' * 10}007\n\ndose,{top}\nA,0\nB{',' * 10}0.10\n")
    assert rows["meta.treatment"].to_pylist() == ["DMSO", "007", "DMSO"] and rows["meta.dose"][1].as_py() == "0.10"
    with pytest.raises(UserError, match="line 4: a second grid"):
        joined(f",{top}\nA,DMSO\n,{top}\nA,taxol\n")


@pytest.mark.parametrize(
    "text",
    [
        'Layout\n\n,,1,2,3,4,5,6,7,8,9,10\n,A,é\n,,\n,B,,,,,,,,,,"1,2-diol"\n',
        '<>, 1, 2, 3\n,,,\nA, e\u0301\nPlate, 8, 9, 10\nB, , , "1,2-diol"\n',
        "007;1;2;3\nA;é\n007;9;10;11\nB;;1,2-diol\n\nPlate 1E05;1;2;3\nA;é\n\nspare;1;2;3\nA;other\n",
    ],
    ids=["indented", "inner wells", "one for each plate"],
)
def test_a_grid_may_start_anywhere_and_name_its_plate(joined, text):
    rows = joined(text)
    assert rows["meta.treatment"].to_pylist() == ["é", "1,2-diol", "é"]
    assert [name for name in rows.column_names if name.startswith("meta.")][3:] == ["meta.treatment"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",1,2,3\nA,1,2-diol,b,c\n", "line 2: row A is longer than the grid"),
        (',1,2,3\nA,"a,b,c\nB,d,e,f\n', "Check the quotes"),
        ("Plate 1,1,2,3\nA,a\nPlate 2,1,2,3\nA,b\n", "plates that no image has: 'Plate 1', 'Plate 2'"),
        ("plate,well,drug\n7,A1,a\n1.00E+05,A1,c\n", r"plates that no image has: '1.00E\+05', '7'"),
    ],
)
def test_a_map_that_would_be_misread_is_refused(joined, text, message):
    with pytest.raises(UserError, match=message):
        joined(text)


def test_rows_of_numbers_are_no_grid(joined):
    assert joined("row,column,dose,hours\nA,1,2,3\nB,10,11,12\n")["meta.dose"].to_pylist() == ["2", "11", "2"]
    assert joined('"well";"drug"\n"A1";"1,2,3-triazole"\n"B10";"b"\n')["meta.drug"][0].as_py() == "1,2,3-triazole"


def test_a_binary_mask_is_refused_where_most_cells_touch(save, noise, pack):
    mask = np.zeros((90, 90), np.uint8)
    mask[:60], mask[70:80, 10:20], mask[70:80, 40:50] = 1, 1, 1
    save("a.tif", noise(2, 90, 90)), save("m.tif", mask)
    Path("fields.csv").write_text("path,mask\na.tif,m.tif\n")
    with pytest.raises(UserError, match="binary mask"):
        pack("fields.csv", **OBJECTS)


def test_a_plate_map_may_give_labels_splits_and_groups_to_objects(joined):
    rows = joined("well,Label,split,batch\nA1,a,Train,x\nB10,b,test,y\n", group="batch", **OBJECTS).to_pylist()
    assert Counter((row["label"], row["split"], row["group"]) for row in rows) == {
        ("a", "train", "x"): 10,
        ("b", "test", "y"): 5,
    }


def test_rows_with_no_match_or_two_are_named(joined):
    text = "plate,well,drug\n007,A1,a\n007,A01,b\n1E05,A1,c\n"
    with pytest.raises(UserError, match=r"Well=A01 \(lines 2 and 3\), Metadata_Plate=007 Metadata_Well=B10 \(no row\)"):
        joined(text)
    assert joined(text, skip_bad=True, **OBJECTS)["meta.drug"].to_pylist() == ["c"] * 5
    with pytest.raises(UserError, match="has no `Metadata_Well` column"):
        joined("place,drug\nA1,a\n")
