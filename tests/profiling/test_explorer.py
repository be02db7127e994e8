import csv
import io
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from screens import SCORED, features_of, screen, write_table
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import scale
from support import pack_arrays

import icvit
from icvit.errors import UserError
from icvit.inference.feature_tables import FeatureTable
from icvit.profiling import exploration, projection
from icvit.profiling.neighbours import nearest_rows
from icvit.profiling.variance import explained

DRUGS = ['</script><img src=x onerror="alert(1)">', "=1+1", "007", "DMSO"]
CHANNELS = ["DNA", "<blink>actin"]
PLACE = """row => {
  const plot = document.getElementById("map"), box = plot.getBoundingClientRect();
  const share = (axis) => {
    const [low, high] = plot.layout[axis + "axis"].range;
    return (plot.data[0][axis][row] - low) / (high - low);
  };
  return [box.left + box.width * share("x"), box.bottom - box.height * share("y")];
}"""


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    """96 cells in 32 fields. A cell's second channel is flat, and as bright as its drug's number says."""
    folder, rng = tmp_path_factory.mktemp("explored"), np.random.default_rng(0)
    kinds = np.arange(96) // 3 % 4
    images = [
        np.stack([rng.integers(0, 99 + n, (16, 16)), np.full((16, 16), 60 * kind)]) for n, kind in enumerate(kinds)
    ]
    columns = {"plate": np.arange(96) // 48, "well": [f"B{n // 3 % 4 + n // 24 % 2 * 4 + 1}" for n in range(96)]}
    columns |= {"site": np.arange(96) // 12 % 2, "drug": np.take(DRUGS, kinds), "<u>area": np.arange(96) + 0.5}
    source = pack_arrays(folder / "shards", np.array(images, "u1"), CHANNELS, **columns)
    return icvit.embed(weights="intensity", data=source.address, out=folder / "<marquee>cells.parquet")


@pytest.fixture
def visit(browser):
    problems = []

    def visit(file):
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on(
            "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or problems.append(request)
        )
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield visit
    assert problems == []


def described(page, where):
    return dict(zip(*(page.locator(f"{where} {tag}").all_text_contents() for tag in ("dt", "dd")), strict=True))


def lasso(page, first, last):
    (left, top), (right, bottom) = first, last
    page.get_by_role("button", name="Lasso").click()
    page.mouse.move(left, top)
    page.mouse.down()
    for corner in ((right, top), (right, bottom), (left, bottom), (left, top + 9)):
        page.mouse.move(*corner)
    page.mouse.up()


def saved(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    return list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))


@pytest.mark.slow
def test_colour_hover_neighbours_and_selection_in_chromium(cells, visit, tmp_path):
    frame, page = pd.read_parquet(cells), visit(icvit.report(cells, out=tmp_path / "cells.html"))
    shown = frame.iloc[exploration.Exploration.of(FeatureTable(cells)).rows]

    def colours():
        return page.eval_on_selector_all("#map .point", "points => points.map(point => point.style.fill)")

    assert sorted(page.locator("#legend span").all_text_contents()) == sorted(DRUGS)
    assert len(set(colours())) == len(set(zip(colours(), shown["Metadata_drug"], strict=True))) == 4
    page.select_option("#colour", label="<u>area")
    by_area = np.array(colours())[np.argsort(shown["Metadata_<u>area"].astype(float))]
    assert (by_area[0], by_area[-1]) == ("rgb(68, 1, 84)", "rgb(253, 231, 37)")  # the ends of viridis

    page.mouse.move(*page.evaluate(PLACE, 0))
    page.wait_for_selector("#tip canvas")
    assert page.locator("#tip .portrait .cut").all_text_contents() == CHANNELS
    page.mouse.click(*page.evaluate(PLACE, 0))
    picked = frame.set_index("Metadata_id", drop=False).loc[described(page, "#point")["id"]]
    assert picked["Metadata_id"] == shown["Metadata_id"].iloc[0]
    pixel = "document.querySelectorAll('#portrait canvas')[2].getContext('2d').getImageData(8, 8, 1, 1).data"
    page.wait_for_function(f"{pixel}[3]")
    assert page.evaluate(f"{pixel}[0]") == pytest.approx(85 * DRUGS.index(picked["Metadata_drug"]), abs=4)

    similar = pd.Series(cosine_similarity(scale(frame[features_of(frame)].astype(float)))[shown.index[0]]).drop(
        shown.index[0]
    )
    fields = frame.groupby(["Metadata_plate", "Metadata_well", "Metadata_site"]).ngroup()
    for scope, allowed in (("other fields", similar[fields != fields[shown.index[0]]]), ("anywhere", similar)):
        page.select_option("#scope", scope)
        areas = page.locator("#neighbours .cut").all_text_contents()
        assert [int(float(area)) for area in areas] == allowed.nlargest(8).index.tolist()

    places = np.array([page.evaluate(PLACE, row) for row in range(96)])
    right = np.sort(places[:, 0])[47:49].mean()
    lasso(page, places.min(axis=0) - 9, (right, places[:, 1].max() + 9))
    ids = {row["Metadata_id"] for row in saved(page, "Save as CSV")}
    assert (
        set(shown["Metadata_id"][places[:, 0] < right - 2])
        <= ids
        <= set(shown["Metadata_id"][places[:, 0] < right + 2])
    )

    page.select_option("#colour", label="drug")
    page.locator("#legend button", has_text="=1+1").click()
    page.locator("#legend button", has_text="007").click(modifiers=["Shift"])
    assert sorted(row["Metadata_drug"] for row in saved(page, "Save as CSV")) == ["'=1+1"] * 24 + ["007"] * 24
    page.locator("#grids canvas").nth(1).click(position={"x": 18 + 51 * 2.5, "y": 18 + 51 * 1.5})
    assert {(row["Metadata_plate"], row["Metadata_well"]) for row in saved(page, "Save as CSV")} == {("1", "B3")}
    assert page.locator("body img, blink, marquee, u").count() == 0 and "added to drug" in page.inner_text("#shares")


@pytest.mark.slow
def test_many_profiles_are_painted_where_they_are_picked_and_have_their_ranking(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(projection, "LANDMARKS", 100)
    cells, wells = screen(tmp_path / "c.parquet", plates=4, fields=10, width=8, effect=2), tmp_path / "w.parquet"
    result = icvit.profile(cells, **SCORED | {"by": "plate,well,site"}, out=wells)
    page = visit(icvit.report(wells, out=tmp_path / "wells.html"))
    assert "No pictures" in page.inner_text("#notes")
    page.get_by_role("button", name="PCA").click()
    page.locator("#legend button", has_text="hit1").click()
    colour = page.locator("#legend button", has_text="hit1").locator("i").evaluate("dot => dot.style.background")
    box, tint = page.locator("#map").bounding_box(), np.array(re.findall(r"\d+", colour), int)

    def painted():
        """The pixels of the page that have the selection's colour."""
        pixels = np.array(Image.open(io.BytesIO(page.screenshot(clip=box))))[..., :3]
        return np.argwhere(np.abs(pixels - tint).max(axis=2) < 25)[:, ::-1] + (box["x"], box["y"])

    before = painted().mean(axis=0)
    step = (box["x"] + box["width"] / 2 - before[0]) // 2, (box["y"] + box["height"] / 2 - before[1]) // 2
    page.mouse.move(*before)
    page.mouse.down()
    page.mouse.move(*before + step, steps=2)
    page.mouse.up()
    after = painted()
    np.testing.assert_allclose(after.mean(axis=0), before + step, atol=3)
    page.mouse.move(*after[-1])
    assert described(page, "#tip")["treatment"] == "hit1"
    page.mouse.click(*after[-1])
    assert page.input_value("#scope") == "other wells" and page.locator("#neighbours button").count() == 8
    page.keyboard.press("Escape")
    lasso(page, after.min(axis=0) - 15, after.max(axis=0) + 15)
    treatments = [row["Metadata_treatment"] for row in saved(page, "Save as CSV")]
    assert treatments.count("hit1") == 40 and len(treatments) < 400
    assert [row["treatment"] for row in saved(page, "Save all 12")] == [
        row["treatment"] for row in result["treatments"]
    ]
    page.locator("#ranking tbody tr").first.click()
    assert page.inner_text("#selected") == "40 selected" and page.locator("#grids canvas").count() == 4


def test_the_shards_are_found_from_profiles_and_after_a_move_of_both(cells, tmp_path):
    folder = shutil.copytree(cells.parent, tmp_path / "moved")
    icvit.profile(folder / cells.name, by="plate,well", out=(wells := tmp_path / "wells.parquet"))
    page = tmp_path / "page.html"
    assert '"image/webp">' in icvit.report(wells, out=page).read_text()
    elsewhere = shutil.move(folder / "shards", tmp_path / "elsewhere")
    assert '"image/webp">' not in icvit.report(wells, out=page).read_text()
    assert '"image/webp">' in icvit.report(wells, out=page, data=elsewhere).read_text()
    with pytest.raises(UserError, match="a report on other runs"):
        icvit.report(cells, out=page)


@pytest.mark.parametrize("count", [5, 700])
def test_neighbours_are_the_nearest_of_other_fields(count):
    rng = np.random.default_rng(0)
    points, fields = rng.normal(size=(count, 40)).astype("f4"), rng.integers(0, count // 20 + 2, count)
    for found, hidden in zip(nearest_rows(points, fields, 8), (fields[:, None] == fields, np.eye(count)), strict=True):
        similar = np.pad(np.where(hidden, -9, cosine_similarity(points)), [(0, 0), (0, 8)], constant_values=-9)
        best = np.argsort(-similar, axis=1)[:, :8]
        np.testing.assert_array_equal(found.rows, np.where(np.take_along_axis(similar, best, 1) > -9, best, -1))


def test_crops_of_one_file_are_one_field(tmp_path):
    ids = [f"{n // 4}.tif#y{n}x9-{n}" for n in range(40)]
    features = np.repeat(np.random.default_rng(0).normal(size=(10, 5)), 4, axis=0)
    seen = exploration.Exploration.of(FeatureTable(write_table(tmp_path / "t.parquet", features, id=ids)))
    default, anywhere = (seen.rows[found.rows[:, 0]] // 4 == seen.rows // 4 for found in seen.neighbours().values())
    assert anywhere.all() and not default.any()


def test_rows_that_are_no_landmarks_land_in_their_cluster(monkeypatch):
    monkeypatch.setattr(projection, "LANDMARKS", 150)
    kinds = np.arange(900) % 3
    places = projection.tsne_map(4 * np.eye(8)[kinds] + np.random.default_rng(0).normal(0, 0.5, (900, 8)))
    centres = np.array([places[kinds == kind].mean(axis=0) for kind in range(3)])
    assert (np.linalg.norm(places[:, None] - centres, axis=2).argmin(axis=1) == kinds).all()


def test_shares_of_variance_are_those_of_least_squares():
    rng = np.random.default_rng(0)
    treatments, plates = rng.integers(0, 5, 60), rng.integers(0, 4, 60)
    values = rng.normal(size=(60, 3)) + rng.normal(size=(5, 3))[treatments] + rng.normal(size=(4, 3))[plates]

    def r2(*factors):
        design = np.hstack([np.eye(5)[factor] for factor in factors])
        return 1 - np.var(values - design @ np.linalg.lstsq(design, values)[0], axis=0).sum() / values.var(axis=0).sum()

    share = explained(values, plates, treatments)
    assert (share.alone, share.beyond) == pytest.approx((r2(plates), r2(plates, treatments) - r2(treatments)))
    assert explained(values, treatments // 2, treatments).beyond is None
    noise = explained(rng.normal(size=(60, 3000)), plates, treatments)
    assert (noise.alone, noise.beyond) == pytest.approx((noise.alone_by_chance, noise.beyond_by_chance), rel=0.06)
