import itertools

import numpy as np
import pandas as pd
import pytest
from screens import SCORED, features_of, screen, write_table
from sklearn.metrics import average_precision_score

import icvit
from icvit.errors import UserError
from icvit.profiling.retrieval import Pool, _some, permutation_test


@pytest.fixture
def run(tmp_path):
    def run(options=None, **layout):
        cells = screen(tmp_path / "cells.parquet", **layout)
        return icvit.profile(cells, **SCORED | (options or {}), out=tmp_path / "wells.parquet")

    return run


def scores(result, key="map"):
    return {entry["treatment"]: entry[key] for entry in result["treatments"]}


@pytest.mark.slow
@pytest.mark.parametrize("control", ["treatment=DMSO", None])
def test_map_is_what_copairs_finds_in_the_written_table(run, tmp_path, control):
    from copairs.map import average_precision

    result = run({"control": control}, plates=3, repeats=2, effect=0.6)
    table = pd.read_parquet(tmp_path / "wells.parquet")
    table = table.query("Metadata_role != 'fit'").reset_index(drop=True) if control else table
    for ours, apart in ((result, []), (result["across_plates"], ["Metadata_plate"])):
        pairs = ["Metadata_treatment"], apart, [], ["Metadata_role" if control else "Metadata_treatment", *apart]
        found = average_precision(table, table[features_of(table)].to_numpy(), *pairs, progress_bar=False)
        theirs = found.groupby("Metadata_treatment")["average_precision"].mean().drop(["DMSO"] if control else [])
        assert scores(ours) == pytest.approx(theirs.to_dict(), abs=1e-6) and theirs.nunique() > 8
        assert ours["map"] == pytest.approx(theirs.mean(), abs=1e-6)


def test_the_exact_test_is_a_plain_count_with_tied_similarities_and_uneven_wells():
    rng = np.random.default_rng(1)
    wells = np.array([0, 0, 1, 2, 2, 2, 3, 4, 4, 5, 6, 6])
    points = rng.normal(size=(5, 4))[rng.integers(5, size=12)]  # many are equal
    unit = points / np.linalg.norm(points, axis=1, keepdims=True)
    similar = (unit @ unit.T).round(9)

    def plain(chosen):
        own = np.isin(wells, chosen)
        each = [
            average_precision_score(own[wells != wells[q]], similar[q, wells != wells[q]]) for q in own.nonzero()[0]
        ]
        return np.mean(each)

    null = np.array([plain([*pair, last]) for pair in itertools.combinations(range(4), 2) for last in (4, 5, 6)])
    strata = [(np.arange(4), 2), (np.arange(4, 7), 1)]
    score = permutation_test(Pool(points, wells, wells), np.array([0, 2, 5]), strata, 9999, rng)
    observed = plain([0, 2, 5])
    assert score == pytest.approx((observed, null.mean(), np.mean(null > observed - 1e-9), np.mean(null == null.max())))


def test_drawn_arrangements_are_equally_likely():
    drawn = np.sort(_some([(np.arange(5), 3)], 20_000, np.random.default_rng(0)))
    subsets, counts = np.unique(drawn, axis=0, return_counts=True)
    assert subsets.tolist() == [list(subset) for subset in itertools.combinations(range(5), 3)]
    assert np.abs(counts - 2000).max() < 150


@pytest.mark.parametrize("fields", [1, 9])
def test_a_perfect_score_on_two_plates_of_three_wells_has_p_of_a_third_however_many_fields(tmp_path, fields):
    kinds = np.tile(np.repeat([0, 1, 2], fields), 2)
    features = np.eye(3)[kinds] + np.random.default_rng(0).normal(0, 0.01, (6 * fields, 3))
    places = {"plate": np.repeat([1, 2], 3 * fields), "well": [f"A{kind}" for kind in kinds]}
    cells = write_table(tmp_path / "c.parquet", features, **places, site=[*range(fields)] * 6, gene=kinds)
    result = icvit.profile(cells, by="plate,well,site", match="gene", out=tmp_path / "p.parquet")["across_plates"]
    assert result["map"] == 1 and result["significant"] == 0
    assert [*scores(result, "p").values(), result["smallest_p"]] == pytest.approx([1 / 3] * 4)


def test_fields_of_one_well_are_no_replicates(run):
    result = run({"by": "plate,well,site"}, plates=2, hits=0, duds=20, fields=4)
    assert result["map"] == pytest.approx(result["chance"], abs=0.05) and not result["significant"]


def test_a_layout_that_hides_a_lone_hit_says_so(run):
    result = run(plates=2, controls=16, hits=1, duds=19, effect=3)  # 9 x 9 arrangements
    assert result["treatments"][0]["map"] == 1 and not result["significant"]
    assert "none is significant or at least 5." in result["notes"][-1]


def test_controls_in_columns_of_their_own_are_pointed_out(run, tmp_path):
    assert not run(plates=4)["notes"]
    rng, wells = np.random.default_rng(0), [f"{row}{column}" for column in range(1, 5) for row in "ABCDEFGH"]
    drugs = ["DMSO"] * 16 + [*"abcd"] * 4
    cells = write_table(tmp_path / "c.parquet", rng.normal(size=(32, 9)), plate=["p"] * 32, well=wells, treatment=drugs)
    (note,) = icvit.profile(cells, **SCORED, out=tmp_path / "p.parquet")["notes"]
    assert "controls have columns of their own" in note


def test_two_cell_lines_on_a_plate_do_not_make_inert_drugs_significant(tmp_path):
    rng, wells = np.random.default_rng(0), list(itertools.product(["DMSO"] * 16 + [*"abcde"], "XY"))
    rows = [(plate, f"W{number}", *well) for plate in range(4) for number, well in enumerate(wells)]
    columns = dict(zip(("plate", "well", "treatment", "line"), zip(*rows, strict=True), strict=True))
    features = rng.normal(size=(len(rows), 60)) + np.outer(np.equal(columns["line"], "X"), rng.normal(0, 3, 60))
    cells = write_table(tmp_path / "c.parquet", features, **columns)
    options = SCORED | {"match": "treatment,line", "out": tmp_path / "p.parquet"}
    with pytest.raises(UserError, match=r"differ in 'line' \(X, Y\).* --plate line,plate"):
        icvit.profile(cells, **options)
    assert not icvit.profile(cells, **options, plate="line,plate")["significant"]


def test_equal_profiles_have_a_p_of_one(tmp_path):
    cells = write_table(tmp_path / "c.parquet", np.ones((40, 3)), well=range(40), gene=np.arange(40) % 8)
    result = icvit.profile(cells, by="well", match="gene", out=tmp_path / "p.parquet")
    assert set(scores(result, "p").values()) == {1} and result["map"] == pytest.approx(4 / 39)


@pytest.mark.slow
@pytest.mark.parametrize("controls", [2, 8, 32])
def test_planted_effects_are_found_and_rank_first(run, controls):
    result = run(plates=6, controls=controls, hits=5, duds=15)
    for ranked in (result, result["across_plates"]):
        assert all(entry["significant"] and "hit" in entry["treatment"] for entry in ranked["treatments"][:5])
        assert ranked["significant"] <= 6


@pytest.mark.slow
@pytest.mark.parametrize("controls", [2, 8, 32])
@pytest.mark.parametrize("layout", [{"plates": 5}, {"plates": 2, "repeats": 3}], ids=["apart", "sharing plates"])
def test_noise_scores_as_chance_and_is_significant_at_no_more_than_the_stated_rate(run, controls, layout):
    """More features than controls, and replicates that share a plate, are where a fit leaks most."""
    results = [run(**layout, controls=controls, hits=0, duds=10, width=200, seed=seed) for seed in range(12)]
    p = np.array([p for result in results for p in scores(result, "p").values()])
    assert np.mean(p <= 0.05) <= 0.11  # 3 standard errors above 0.05
    assert sum(result["significant"] > 0 for result in results) <= 2
    assert np.mean([result["map"] - result["chance"] for result in results]) == pytest.approx(0, abs=0.03)
