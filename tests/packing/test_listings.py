import re
import shlex
import shutil
import unicodedata
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from icvit.errors import UserError

CLEAN = "path,label,split,time\nim/é.tif,NA,train,12:30:00\nim/b.tif,007,val,1.10\nim/c.tif,1E5,test,no\n"
AS_SAVED = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "title": lambda text: "Plate 7,,,\n\n" + text,
    "header case": lambda text: text.replace("path,label,split", " Path ,LABEL, Split"),
    "spaces": lambda text: text.replace(",", " , "),
    "blank rows": lambda text: text.replace("\n", "\n\n,,,\n"),
    "trailing commas": lambda text: text.replace("\n", ",,\n"),
    "windows paths": lambda text: text.replace("/", "\\"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "split names": lambda text: text.replace("train", "Train").replace(",val", ",validation").replace("test", "TEST"),
    "quotes": lambda text: "\n".join('"' + line.replace(",", '","') + '"' for line in text.splitlines()),
}


def column(source, name):
    return source.table()[name].to_pylist()


@pytest.fixture
def table(save):
    for name in "ébc":
        save(f"im/{name}.tif")

    def table(text, encoding="utf-8"):
        Path("list.csv").write_bytes(text.encode(encoding))
        return "list.csv"

    return table


def test_cells_stay_the_text_that_was_typed(table, pack):
    source = pack(table(CLEAN))
    assert column(source, "id") == ["im/é.tif", "im/b.tif", "im/c.tif"]
    assert column(source, "label") == ["NA", "007", "1E5"]
    assert column(source, "meta.time") == ["12:30:00", "1.10", "no"]
    assert column(pack(table("path,label\nim/b.tif,a;b")), "label") == ["a;b"]


@pytest.mark.slow
@pytest.mark.parametrize("form", AS_SAVED)
def test_a_table_as_people_save_it_gives_the_clean_result(form, table, pack):
    clean = pack(table(CLEAN))
    assert pack(table(AS_SAVED[form](CLEAN))).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no `path` column"),
        ("file,label\nim/b.tif,a", "no `path` column"),
        ("path,label\n", "lists no images"),
        ("path,label,Label\nim/b.tif,a,b", "two columns named 'label'"),
        ("path,label\nim/b.tif,a,b", "line 2: there are 3 cells"),
        (CLEAN[:-12], "line 4: there are 2 cells"),
        ('path,label\nim/b.tif,"a\nim/c.tif,b', "quotes"),
        ("path,split\nim/b.tif,trian", "line 2: the split is 'trian'"),
        ("path,split\nim/b.tif,test\nim/c.tif,", "line 3: the split is ''"),
        ("path,subset\nim/b.tif,train\nim/c.tif,test", "`subset` holds names of splits"),
        ("path,label\n,a", "line 2: a path is empty"),
        ("path\nim/b.tif\nim/b.tif", "listed twice"),
        ("path,split\nim/b.tif,train\n./im/b.tif,test", "in both train and test"),
        ("path,split,group\nim/b.tif,train,g\nim/c.tif,test,g", "group 'g' is in both"),
        ("path,group\nim/b.tif,plate1\nim/c.tif,", "`group` is empty in 1 rows"),
        ("path,x,y\nim/b.tif,2,2\nim/b.tif,4,4", "--crop 64"),
        ("path\nC:\\data\\b.tif", "Windows drive"),
        ("path\npipe:touch x", "no such file"),
        ("path,channels\nim/b.tif,a;b;c", "channels a, b, c but has 2"),
    ],
)
def test_a_mistake_in_a_table_is_named(text, message, table, pack):
    with pytest.raises(UserError, match=message):
        pack(table(text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named(encoding, table, pack):
    with pytest.raises(UserError, match="CSV UTF-8"):
        pack(table(CLEAN, encoding))


def test_a_table_above_the_limit_is_not_read(pack):
    with Path("big.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(UserError, match="above the limit"):
        pack("big.csv")


def test_rows_may_list_their_channels_in_any_order(table, save, noise, pack, images):
    planes = [save(f"{number}.tif", noise(6, 7)) for number in range(4)]
    packed = images(pack(table("path,channels\n0.tif;1.tif,a;b\n2.tif;3.tif,b;a")))
    assert_array_equal(packed["2.tif;3.tif"], [planes[3], planes[2]])


def test_cellprofiler_load_data(table, save, noise, pack, images):
    planes = [save(f"here/{name}.tif", noise(6, 7)) for name in ("d 1", "a")]
    names = "Image_FileName_DNA,Image_PathName_DNA,URL_Actin,FileName_IllumDNA,Metadata_Well\n"
    source = pack(table(names + "d 1.tif,D:\\screen,file:D:/screen/a.tif,illum.npy,E03"), remap="D:\\screen=here")
    assert (source.channel_names, column(source, "meta.Metadata_Well")) == (["DNA", "Actin"], ["E03"])
    assert_array_equal(*images(source).values(), planes)


def test_folders_give_labels_and_splits_and_clutter_is_passed_over(save, pack):
    for path in ("Train/cat/a.ome.tif", "Train/dog/day1/x_0.5um.tif", "validation/007/what?.tif"):
        save(f"set/{path}")
    for clutter in ("Train/cat/._a.tif", ".cache/b.tif", "Train/cat/a_thumb.tif", "Train/Thumbs.db", "__MACOSX/a.tif"):
        save(f"set/{clutter}")
    Path("set/Train/loop").symlink_to("..")
    source = pack("set")
    assert column(source, "label") == ["cat", "dog", "007"]
    assert column(source, "split") == ["train", "train", "val"]
    save("set/stray.tif")
    with pytest.raises(UserError, match=r"stray\.tif is in none"):
        pack("set")


@pytest.mark.parametrize("form", ["{}_images", "{}2017", "{}Set"])
def test_splits_in_longer_names_are_not_taken_for_labels(form, save, pack):
    for split in ("train", "test"):
        save(f"set/{form.format(split)}/cat/a.tif")
    with pytest.raises(UserError, match="Rename them to test and train"):
        pack("set")


def test_a_class_may_have_a_split_in_its_name_and_a_split_folder_may_repeat(save, pack):
    for path in ("a/bullet train/1.tif", "a/test tube/2.tif", "b/test/test/cat/1.tif", "b/train/train/cat/2.tif"):
        save(path)
    assert column(pack("a"), "label") == ["bullet train", "test tube"]
    assert column(pack("b"), "label") == ["cat", "cat"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("DMSO", "dmso"),
        ("DMSO", "DMSO."),
        ("1", "1.0"),
        ("07", "7"),
        ("0.5", "0.50"),
        ("wild type", "Wild_type"),
        ("1 uM", "1.0uM"),
        ("dose_01", "dose_1"),
        ("1e-05", "0.00001"),
    ],
)
def test_two_spellings_of_a_label_are_refused_by_name(first, second, table, save, pack):
    save(f"set/{first}/a.tif"), save(f"set/{second}/b.tif")
    pack(table(f"path,label\nim/b.tif,{first}"), "out")
    for source, options in (
        (f"path,label\nim/b.tif,{first}\nim/c.tif,other;{second}", {}),
        (f"path,label\nim/c.tif,{second}", {"out": "out", "append": True}),
        (None, {}),
    ):
        with pytest.raises(UserError, match="would be two classes") as error:
            pack(table(source) if source else "set", **options)
        assert f"'{first}'" in str(error.value) and f"'{second}'" in str(error.value)


@pytest.mark.parametrize(
    "labels", [("CD4+", "CD4-", "CD4"), ("a_1_10", "a_11_0", "a_110"), ("1", "-1", "10"), ("1-11", "11-1", "1.11")]
)
def test_labels_that_only_look_alike_are_classes(labels, table, pack):
    assert column(pack(table("path,label\nim/é.tif,{}\nim/b.tif,{}\nim/c.tif,{}".format(*labels))), "label") == [
        *labels
    ]


def test_a_folder_with_a_manifest_follows_it(table, pack, capsys):
    shutil.move(table(CLEAN), "manifest.csv")
    assert column(pack("."), "split") == ["train", "val", "test"]
    assert column(pack(".", pattern="none"), "split") == ["train"] * 3
    assert "passes over manifest.csv" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pattern", "name", "channels"),
    [
        ("ch", "r01c0{image}f01p01-{channel}sk1fk1fl1.tiff", ["ch1", "ch2", "ch10"]),
        ("w", "P_A0{image}_s1_{channel}{number}A3F5C6D-1111-2222-3333-44445555666{image}.tif", ["w1", "w2"]),
        ("d", "AS_D0{image}f00{channel}.tif", ["d0", "d1"]),
        ("band", "scene{image}_{channel}.tif", ["B02", "B8A", "B11"]),
        ("imagej", "{channel}-cell{image}.tif", ["C1", "C2"]),
        ("stain", "{channel}_00{image}.tif", ["DAPI", "GFP"]),
        ("suffix", "cell_rfp_{image}_{channel}.tif", ["gfp", "rfp"]),
    ],
)
def test_one_file_per_channel_is_noticed_and_joined(pattern, name, channels, save, noise, pack, images):
    def path(image, number):
        return "set/" + name.format(image=image, channel=channels[number], number=number)

    expected = [[save(path(image, number), noise(6, 7)) for number in range(len(channels))] for image in range(3)]
    with pytest.raises(UserError, match=f"--pattern {pattern} to join"):
        pack("set")
    source = pack("set", pattern=pattern)
    assert source.channel_names == channels
    assert_array_equal(list(images(source).values()), expected)
    assert pack("set", pattern="none").count() == 3 * len(channels)
    Path(path(1, 0)).unlink()
    with pytest.raises(UserError, match=f"no file for {channels[0]}"):
        pack("set", pattern=pattern)


@pytest.mark.parametrize(
    ("layout", "channels"),
    [
        ("{channel}/{label}{number}.tif", ["one", "two"]),
        ("{channel}/{label}/{number}.tif", ["dapi", "gfp"]),
        ("{label}/{channel}/{number}.tif", ["dapi", "gfp"]),
        ("{channel}/{label}/{label}{number}.tif", ["CD3", "CD8"]),
        ("{channel}/{label}/{number}_{channel}.tif", ["actin", "nuc"]),
        ("{label}/point{number}/{channel}.tif", ["CD3", "SMA"]),
        ("{label}/{channel}_{number}.tif", ["actin", "nuclei"]),
        ("{label}/{number}_{channel}.tif", ["405", "488"]),
        ("train/{channel}/{label}/{number}_{channel}_x.tif", ["dna", "tubulin"]),
    ],
)
def test_channels_apart_are_refused_with_the_pattern_that_joins_them(layout, channels, save, noise, pack, images):
    cells = [{"label": label, "number": number} for label in ("k0", "k1") for number in range(2)]
    expected = [
        [save("set/" + layout.format(channel=name, **cell), noise(6, 7)) for name in channels] for cell in cells
    ]
    with pytest.raises(UserError, match="one file per channel") as error:
        pack("set")
    source = pack("set", pattern=shlex.split(re.search("--pattern (.*) to join", str(error.value))[1])[0])
    assert source.channel_names == channels
    assert column(source, "label") == (["k0", "k0", "k1", "k1"] if "{label}/" in layout else [None] * 4)
    assert_array_equal(list(images(source).values()), expected)


@pytest.mark.parametrize(
    ("layout", "shape", "counts"),
    [
        ("{label}/{number}.tif", (3, 6, 7), (4, 4)),
        ("{label}/{number}.tif", (6, 7), (4, 6)),
        ("{label}/{number}.tif", (6, 7), (8, 8)),
        ("{label}/plate{plate}/{number}.tif", (6, 7), (8, 8)),
        ("{split}/{label}/img_{number:03d}.tif", (6, 7), (8, 8)),
        ("{label}/{label}_{number}.tif", (6, 7), (4, 4)),
        ("{split}/{label}/{label}{number}.tif", (6, 7), (4, 4)),
    ],
)
def test_classes_and_splits_that_number_their_files_are_not_channels(layout, shape, counts, save, noise, pack):
    for label, count in zip(("cat", "dog"), counts, strict=True):
        for number in range(count):
            for plate, split in enumerate(("train", "test")):
                save("set/" + layout.format(label=label, number=number, split=split, plate=plate), noise(*shape))
    assert set(column(pack("set"), "label")) == {"cat", "dog"}


def test_classes_may_be_named_after_one_stain(save, noise, pack):
    for label in ("gfp_negative", "gfp_positive"):
        for number in range(4):
            save(f"set/{label}/{number}.tif", noise(6, 7))
    assert set(column(pack("set"), "label")) == {"gfp_negative", "gfp_positive"}


@pytest.mark.parametrize("layout", ["{0}/{1}.tif", "{0}/{0}_{1}.tif"])
@pytest.mark.parametrize("shared", ["objects", "sizes"])
def test_channel_folders_with_any_names_are_known_by_their_pixels(layout, shared, save, noise, pack):
    for number in range(8):
        objects = noise(16, 16)
        for name in ("one", "two"):
            save(
                "set/" + layout.format(name, number),
                noise(9 + number, 9) if shared == "sizes" else objects + noise(16, 16),
            )
    with pytest.raises(UserError, match="one file per channel"):
        pack("set")


def test_sentinel_bands_are_brought_to_the_finest_grid(noise, pack, images):
    pytest.importorskip("rasterio")
    bands = {"R60m/T_B01_60m": noise(8, 8), "R10m/T_B02_10m": noise(48, 48), "R20m/T_B8A_20m": noise(24, 24)}
    for name, pixels in (bands | {"R20m/T_B02_20m": noise(24, 24), "QI/MSK_DETFOO_B01": noise(8, 8)}).items():
        Path("scene", name).parent.mkdir(parents=True, exist_ok=True)
        Path("scene", f"{name}.jp2").write_bytes(imagecodecs.jpeg2k_encode(pixels, codecformat="jp2", reversible=True))
    whole = np.stack([band.repeat(48 // len(band), 0).repeat(48 // len(band), 1) for band in bands.values()])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("icvit.packing.plan.BLOCK_BYTES", 1)
        tiles = list(images(pack("scene", pattern="band", tile=25)).values())
    assert_array_equal(tiles, [whole[:, y : y + 25, x : x + 25] for y in (0, 23) for x in (0, 23)])


def test_channel_files_of_different_sizes_are_refused(table, save, noise, pack):
    save("big.tif", noise(12, 14))
    with pytest.raises(UserError, match=r"b\.tif: it has 6 x 7.*--upsample"):
        pack(table("path\nbig.tif;im/b.tif"))


def test_empty_tiles_are_left_out_and_counted(save, noise, pack, capsys):
    image = noise(2, 16, 24)
    image[:, :8, :16] = 0
    save("a.tif", image)
    assert column(pack("a.tif", tile=8), "id") == ["a.tif#y0x16", "a.tif#y8x0", "a.tif#y8x8", "a.tif#y8x16"]
    assert "2 empty tiles" in capsys.readouterr().err


def test_crops_are_centred_on_cells(table, save, noise, pack, images, capsys):
    image = save("field.tif", noise(2, 30, 40))
    cells = "path;Location_Center_X;Location_Center_Y;label\nfield.tif;30,6;10;a\nfield.tif;5;20;b\nfield.tif;1;1;c"
    source = pack(table(cells), crop=8)
    assert_array_equal(list(images(source).values()), [image[:, 6:14, 27:35], image[:, 16:24, 1:9]])
    assert column(source, "group") == ["field.tif", "field.tif"]
    assert "1 crops that reach past" in capsys.readouterr().err
    with pytest.raises(UserError, match="outside its 40 x 30"):
        pack(table("path,x,y\nfield.tif,10,35"), crop=8)


def test_a_centre_comes_from_one_pair_of_columns(table, save, noise, pack, only_image):
    image = save("field.tif", noise(2, 30, 40))
    cell = only_image(table("path,y,Location_Center_X,Location_Center_Y\nfield.tif,22,30,10"), crop=8)
    assert_array_equal(cell, image[:, 6:14, 26:34])
    with pytest.raises(UserError, match="columns `x` and `y`"):
        pack(table("path,y,Location_Center_X\nfield.tif,22,30"), crop=8)


def test_cells_whose_centres_round_to_one_pixel_are_all_packed(table, save, noise, pack):
    save("field.tif", noise(2, 30, 40))
    cells = "path,x,y,label\nfield.tif,10.2,10,a\nfield.tif,9.8,10,b\nfield.tif,10,10.1,c"
    source = pack(table(cells), crop=8)
    assert column(source, "id") == ["field.tif#y10x10", "field.tif#y10x10-2", "field.tif#y10x10-3"]
    assert (column(source, "label"), column(source, "group")) == (["a", "b", "c"], ["field.tif"] * 3)
    with pytest.raises(UserError, match="listed twice"):
        pack(table(cells + "\nfield.tif,9.8,10,b"), crop=8)


def test_drawn_splits_keep_images_and_groups_whole(save, noise, pack):
    for well in range(10):
        for site in range(2):
            save(f"set/A{well}_{site}.tif", noise(2, 8, 16), "ZYX")
    for group, count in ((None, 20), ("Well", 10)):
        source = pack("set", pattern=r"(?P<well>A\d)_", group=group, split="60,20,20", tile=8, reduce="each")
        assert [source.count(split) for split in ("train", "val", "test")] == [48, 16, 16]
        assert len(source.table().group_by(["group", "split"]).aggregate([])) == count
