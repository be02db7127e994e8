"""What the names of files and folders say, as instruments write them, and which files are images at all."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from icvit.errors import UserError
from icvit.packing import left_out
from icvit.packing.listings.dispatch import list_source


def suggested_pattern(pack, **options):
    with pytest.raises(UserError, match="one file per channel") as error:
        pack("set", **options)
    return shlex.split(re.search("--pattern (.*) to join", str(error.value))[1])[0]


def column(source, name):
    return source.table()[name].to_pylist()


EXPORTS = {  # with the field f, the frame t, the slice z, and the channel as a number c and a name
    "Yokogawa": "plate_C0{f}_T000{t}F001L01A0{c}Z0{z}C0{c}.tif",
    "CQ1": "W000{f}F0001T000{t}Z00{z}C{c}.tif",
    "Operetta": "r02c0{f}f01p0{z}-ch{c}sk{t}fk1fl1.tiff",
    "ImageXpress": "TimePoint_{t}/ZStep_{z}/p_B0{f}_s1_w{c}0000{t}{z}{f}{c}-1111-2222-3333-444455556666.TIF",
    "IN Cell": "B - {f}(fld 1 wv {name} - {name} z {z} time {t} - {t}00 ms).tif",
    "Cytation": "B{f}_02_{c}_1Z{z}_{name}_00{t}.tif",
    "Incucyte": "{name}/VID9_B{f}_1_00d0{t}h00m.tif",
    "Leica": "Series00{f}_t0{t}_z0{z}_ch0{c}.tif",
    "Zeiss": "scan_s{f}t{t}z{z}c{c}_ORG.tif",
    "Nikon": "exp_t{t}xy{f}z{z}c{c}.tif",
    "Micro-Manager": "Pos{f}/img_00000000{t}_{name}_00{z}.tif",
    "ScanR": "B{f}--W0000{f}--P00001--Z0000{z}--T0000{t}--{name}.tif",
    "EVOS": "scan_R_p0{t}_z0{z}_0_A0{f}f00d{c}.TIF",
    "Squid": "t{t}/B{f}_0_{z}_Fluorescence_{name}_Ex.tiff",
    "Columbus": "00{f}001-1-00{t}00{z}00{c}.tif",
    "Keller": "SPM0{f}_TM00000{t}_CM00_CHN0{c}.tif",
    "Fiji": "Z-Stack {z}/a{f} - T={t} {name}.tif",
    "a lab's own": "fov{f} filter-{c} slice {z} frame{t}.tif",
}


@pytest.mark.parametrize("instrument", EXPORTS)
def test_channels_slices_and_frames_in_names_are_one_image(instrument, noise, save, pack, images):
    pixels = noise(2, 2, 2 if "{z}" in EXPORTS[instrument] else 1, 2, 6, 7)
    for f, t, z, c in np.ndindex(pixels.shape[:4]):
        name = EXPORTS[instrument].format(f=f + 2, t=t + 1, z=z + 1, c=c + 1, name=["DAPI", "GFP"][c])
        save(f"set/{name}", pixels[f, t, z, c])
    source = pack("set", pattern=suggested_pattern(pack), reduce="z=max,t=each")
    assert_array_equal(list(images(source).values()), pixels.max(axis=2).reshape(4, 2, 6, 7))
    assert len(set(column(source, "group"))) == 2
    assert set(column(source, "label")) <= {None, "Pos2", "Pos3"}


@pytest.mark.parametrize(
    ("name", "channels"),
    [("pos{f}_LED{c}_x.tif", (470, 555)), ("scan{f}_{c}_raw.tif", (1, 2)), ("a{f}-{c}-1.tif", ("Ab", "Ce"))],
)
def test_a_token_on_no_list_is_known_by_its_values_or_by_the_pixels(name, channels, noise, save, pack, images):
    pixels = noise(3, 2, 6, 7) * np.array([1, 4], "uint16")[:, None, None]
    for f, c in np.ndindex(3, 2):
        save("set/" + name.format(f=f, c=channels[c]), pixels[f, c])
    assert_array_equal(list(images(pack("set", pattern=suggested_pattern(pack))).values()), pixels)


def test_the_suggested_pattern_takes_channels_whose_names_have_several_words(noise, save, pack):
    names = ["Bright Field", "DAPI 377,447", "GFP 469,525"]
    for well, c in np.ndindex(2, 3):
        save(f"set/B{well}_01_{c}_1_{names[c]}_001.tif", noise(6, 7))
    assert pack("set", pattern=suggested_pattern(pack)).channel_names == names


@pytest.mark.parametrize(
    "name",
    [
        "plate_{row}0{i}_site{j}_x.tif",
        "plate_C0{i}_s{j}_x.tif",
        "plate_B0{i}_s{j}_x.tif",
        "plate_{last_row}0{i}_s{j}_x.tif",
        "tile_r{i}_c{j}_x.tif",
        "mouse{i}_{j}.tif",
        "T3{i}UUP_20230101T10{j}000_1.tif",
        "T{i}/{count}.tif",
        "AST_L1T_003{i}{j}.tif",
    ],
)
def test_wells_fields_tiles_dates_and_stages_are_images_of_their_own(name, noise, save, pack):
    rows = [{"row": row, "last_row": last} for row, last in zip("BC", "ST", strict=True)]
    names = {name.format(i=i, j=j, count=j - 1, **row) for i in (2, 3, 4) for j in (1, 2) for row in rows}
    for path in names:
        save(f"set/{path}", noise(6, 7))
    assert pack("set").count() == len(names)


@pytest.mark.parametrize("name", ["cell_t{}.tif", "frame{}.png", "slice_{}.png", "c{}.png", "cell_c{}.png", "b{}.png"])
def test_numbered_files_in_class_folders_are_images_of_their_own(name, noise, pack):
    for label, number in np.ndindex(2, 4):
        Path("set", "ab"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(18, 18, dtype="uint8")).save(f"set/{'ab'[label]}/{name.format(number + 1)}")
    source = pack("set")
    assert (column(source, "label"), len(set(column(source, "group")))) == (list("aaaabbbb"), 8)


def test_numbered_files_in_class_folders_are_frames_if_they_look_so_or_the_user_says_so(noise, save, pack):
    for label in "ab":
        field = noise(18, 18)
        for t in range(3):
            save(f"alike/{label}/cell_t{t}.tif", field + noise(18, 18) // 4)
            save(f"unlike/{label}/cell_t{t}.tif", noise(18, 18))
    with pytest.raises(UserError, match=r"3 frames.*--reduce.*--pattern none"):
        pack("alike")
    assert pack("unlike", reduce="max").count() == 2


@pytest.mark.parametrize("classes", ["control t1 t2", "HeLa T24 T84", "4T1 NIH3T3 T47D", "TP53_KO TP53_WT"])
@pytest.mark.parametrize("slices", [1, 2])
def test_a_class_whose_name_looks_like_a_time_point_keeps_it(classes, slices, noise, save, pack):
    for number, label in enumerate(classes.split()):
        for z in range(slices):
            save(f"set/{label}/field{number}_z{z}.tif", noise(6, 7))
    assert sorted(column(pack("set", reduce="max"), "label")) == classes.split()


@pytest.mark.parametrize(
    ("name", "channels"), [("ROI_00{f}/{c}.tiff", ["Ir191", "Sm147"]), ("{c}_sample{f}.tif", ["W1", "W2"])]
)
def test_the_suggested_pattern_does_not_take_fields_for_channels(name, channels, noise, save, pack):
    for f, c in np.ndindex(3, 2):
        save("set/" + name.format(f=f, c=channels[c]), noise(6, 7))
    assert pack("set", pattern=suggested_pattern(pack)).channel_names == channels


def test_planes_in_folders_are_no_classes_and_stay_in_one_split(noise, save, pack):
    for label, field, z in np.ndindex(2, 4, 3):
        save(f"set/z{z}/{'ab'[label]}/field{label}{field}.tif", noise(6, 7))
    with pytest.raises(UserError, match=r"3 slices along Z.*--reduce"):
        pack("set")
    rows = pack("set", reduce="each", split="50,0,50").table()
    assert (len(rows), set(rows["label"].to_pylist())) == (24, {"a", "b"})
    assert len(rows.group_by(["group", "split"]).aggregate([])) == 8
    assert set(column(pack("set", pattern="none"), "label")) == {"z0", "z1", "z2"}


def test_time_points_whose_files_do_not_pair_up_are_no_classes_either(save, pack):
    save("set/TimePoint_1/a.tif"), save("set/TimePoint_2/b.tif")
    assert column(pack("set"), "label") == [None, None]


def test_groups_named_z_and_t_count_planes(noise, save, only_image):
    planes = [save(f"set/a.{z}.tif", noise(6, 7)) for z in (8, 9, 10)]
    assert_array_equal(only_image("set", pattern=r"\.(?P<z>\d+)\.", reduce="middle"), planes[1][None])


def test_an_unfinished_last_frame_and_saved_projections_go_but_a_gap_is_refused(noise, save, pack, images):
    pixels = noise(3, 2, 2, 6, 7)
    for t, z, c in list(np.ndindex(3, 2, 2))[:-1]:
        save(f"set/TimePoint_{t}/ZStep_{z}/a_w{c}.tif", pixels[t, z, c])
    save("set/TimePoint_0/a_w0.tif", noise(6, 7))
    found = images(pack("set", pattern="w", reduce="z=max,t=each"))
    assert_array_equal(list(found.values()), pixels[:2].max(axis=1))
    Path("set/TimePoint_1/ZStep_0/a_w1.tif").unlink()
    with pytest.raises(UserError, match="lacks some of the slices or frames for w1"):
        pack("set", pattern="w", reduce="max")


PRODUCTS = {
    "LE07_L2SP_044034_20200101_20200102_02_T1_{}.TIF": (["SR_B1", "SR_B7", "ST_B6"], ["QA_PIXEL", "ST_QA"], "B1 B6 B7"),
    "LE07_L1TP_044034_{}.TIF": (["B1", "B6_VCID_1", "B6_VCID_2"], ["BQA"], "B1 B6_VCID_1 B6_VCID_2"),
    "LC08_01_T1_sr_{}.tif": (["band2", "band10"], ["aerosol"], "band2 band10"),
    "HLS.S30.T10SEG.2023001T184751.v2.0.{}.tif": (["B02", "B8A", "B11"], ["Fmask", "SZA"], "B02 B8A B11"),
    "MOD09GA.061_sur_refl_{}_1_doy2023001_aid0001.tif": (["b01", "b02"], ["QC_500m"], "b01 b02"),
    "measurement/s1a-iw-grd-{}.tiff": (["vh-20230101t05-002", "vv-20230101t05-001"], [], "vh vv"),
    "S1A_IW_20230101T05_DVP_RTC30_{}.tif": (["VH", "VV"], ["dem"], "VH VV"),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_satellite_products_fit_the_band_pattern(name, noise, save, pack):
    bands, others, channels = PRODUCTS[name]
    for band in bands + others:
        save("set/" + name.format(band), noise(6, 7))
    assert suggested_pattern(pack) == "band"
    source = pack("set", pattern="band")
    assert (source.channel_names, source.count()) == (channels.split(), 1)


def test_landsats_panchromatic_band_is_one_pixel_short_of_twice_the_others(noise, save, only_image):
    coarse, fine = save("set/LC08_B4.TIF", noise(6, 7)), save("set/LC08_B8.TIF", noise(11, 13))
    assert_array_equal(only_image("set", pattern="band"), [coarse.repeat(2, 0).repeat(2, 1)[:11, :13], fine])


def test_load_data_chooses_series_and_frames_and_may_split_the_series(noise, pack, images):
    pixels = noise(2, 3, 2, 6, 7)
    with tifffile.TiffWriter("plate.ome.tif") as file:
        for field in pixels:
            file.write(field, metadata={"axes": "ZCYX"})
    header = "Image_FileName_A,Image_Series_A,Image_Frame_A,FileName_B,Series_B,Frame_B,Channel_B,split\n"
    rows = "plate.ome.tif,0,0,plate.ome.tif,0,5,-1,train\nplate.ome.tif,1.0,3,plate.ome.tif,1,2,,test\n"
    Path("a.csv").write_text(header + rows)
    found = list(images(pack("a.csv")).values())
    assert_array_equal(found, [[pixels[0, 0, 0], pixels[0, 2, 1]], [pixels[1, 1, 1], pixels[1, 1, 0]]])
    for cells, message in (("2,0", "no series 2"), ("0,6", "6 planes"), ("0,first", "Frame_A is 'first'")):
        Path("b.csv").write_text(f"FileName_A,Series_A,Frame_A\nplate.ome.tif,{cells}")
        with pytest.raises(UserError, match=message):
            pack("b.csv")


def test_a_file_whose_series_have_other_channels_names_the_ways_to_choose(noise, pack):
    with tifffile.TiffWriter("a.ome.tif") as file:
        for names in (["dna", "er"], ["dna", "er"], ["er", "dna", "actin"]):
            file.write(noise(len(names), 6, 7), photometric="minisblack", metadata={"Channel": {"Name": names}})
    with pytest.raises(UserError, match=r"series s2.*--channels.*Series_X"):
        pack("a.ome.tif")
    assert pack("a.ome.tif", channels="dna,er").count() == 3
    Path("a.csv").write_text("FileName_X,Series_X\na.ome.tif,2")
    assert len(pack("a.csv").channel_names) == 3


def test_load_data_chooses_pages_and_colours(noise, only_image):
    pages, colours = noise(5, 6, 7, dtype="uint8"), noise(6, 7, 3, dtype="uint8")
    tifffile.imwrite("pages.tif", pages, metadata=None)
    Image.fromarray(colours).save("colours.png")
    Path("a.csv").write_text("FileName_A,Frame_A,FileName_B,Frame_B,Channel_B\npages.tif,4,colours.png,0,2")
    assert_array_equal(only_image("a.csv"), [pages[4], colours[..., 2]])
    Path("b.csv").write_text("FileName_A,Series_A,Frame_A\ncolours.png,0,0")
    assert len(only_image("b.csv")) == 3


def test_images_are_known_by_their_content_and_all_else_is_counted(noise, pack):
    Path("set").mkdir()
    formats = {"1": "TIFF", "2.001": "TIFF", "3.flex": "TIFF", "4.jfif": "JPEG", "5.dat": "PNG", "6.bmp": "BMP"}
    others = {"1.ovr": "TIFF", "1.bak": "TIFF", "1_udm2.tif": "TIFF", "7.vsi": "TIFF"}
    for name, kind in (formats | others).items():
        Image.fromarray(noise(6, 7, dtype="uint8")).save(f"set/{name}", kind)
    for name, text in (("notes.txt", "MM II"), ("run.log", "BM"), ("empty", ""), ("a.ome.xml", "<OME/>")):
        Path("set", name).write_text(text)
    assert column(pack("set"), "id") == list(formats)
    with left_out.counting() as reasons:
        list_source(Path("set"))
    assert reasons == {
        "sidecar files": 1,
        "backups and unfinished copies": 1,
        "quality masks": 1,
        "files that are not images": 4,
        "images in formats that icvit does not read": 1,
    }


def test_a_class_in_a_format_that_is_not_read_does_not_vanish(save, pack):
    save("set/control/a.tif"), save("set/treated/b.oib")
    with pytest.raises(UserError, match=r"treated/b\.oib: icvit does not read its format"):
        pack("set")
    assert pack("set", skip_bad=True).count() == 1


def test_a_dry_run_counts_what_the_folder_and_the_files_leave_out(noise, pack):
    Path("set").mkdir()
    Path("set/notes.txt").write_text("a")
    with tifffile.TiffWriter("set/a.ome.tif") as file:
        for name in ("scan", "label image"):
            file.write(noise(6, 7, 3, dtype="uint8"), metadata={"Name": name})
    (found,) = pack("set", dry_run=True)["sources"]
    assert found["left_out"] == {"files that are not images": 1, "label, overview and thumbnail pictures": 1}
