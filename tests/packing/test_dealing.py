"""The promises of dealing, over seeded random sets."""

import itertools

import numpy as np
import pyarrow as pa
import pytest

from icvit.data.dealing import FREE, deal

SPLITS, NEEDS = (0.8, 0.1, 0.1), (0, 2, 1)


def text(values):
    return pa.array([str(value) for value in values])


def random_set(kind, seed):
    """The groups and labels of 240 rows."""
    rng = np.random.default_rng(seed)
    wells = np.arange(240) // 4
    return {
        "even": (np.arange(240), np.arange(240) % 4),
        "rare classes": (np.arange(240), rng.geometric(0.35, 240)),
        "many classes": (np.arange(240), rng.integers(50, size=240)),
        "wells": (wells, rng.integers(5, size=60)[wells]),
        "fields of several classes": (np.arange(240) // 12, rng.integers(3, size=240)),
    }[kind]


@pytest.mark.parametrize("kind", ["even", "rare classes", "many classes", "wells", "fields of several classes"])
@pytest.mark.parametrize(("shares", "needs"), [(SPLITS, NEEDS), ((0.8, 0.2), (0, 1)), ((1, 1, 1), ())])
def test_removing_one_row_of_240_moves_at_most_4_others(kind, shares, needs):
    for seed in range(2):
        groups, labels = map(text, random_set(kind, seed))
        before = deal(groups, labels, shares, seed, needs)
        for kept in ~np.eye(240, dtype=bool)[seed::2]:
            assert (deal(groups.filter(kept), labels.filter(kept), shares, seed, needs) != before[kept]).sum() <= 4


@pytest.mark.parametrize("seed", range(3))
def test_in_wells_of_any_size_only_a_last_row_moves_others_and_at_most_a_well_for_each_cut(seed):
    rng = np.random.default_rng(seed)
    wells = rng.integers(100, size=240)
    groups, labels = text(wells), text(rng.integers(3, size=100)[wells])
    before = deal(groups, labels, SPLITS, seed, NEEDS)
    for well, kept in zip(wells, ~np.eye(240, dtype=bool), strict=True):
        moved = deal(groups.filter(kept), labels.filter(kept), SPLITS, seed, NEEDS) != before[kept]
        assert len(set(wells[kept][moved])) <= (0 if well in wells[kept] else 2)


def test_a_stray_label_does_not_decide_where_its_well_goes():
    wells = np.arange(240) // 6
    labels = wells % 2
    before = deal(text(wells), text(labels), SPLITS, 0, NEEDS)
    for row in range(6, 240, 12):
        stray = np.where(np.arange(240) == row, 0, labels)
        assert (deal(text(wells), text(stray), SPLITS, 0, NEEDS) == before).all()


@pytest.mark.parametrize("seed", range(20))
def test_groups_stay_whole_and_each_class_reaches_the_splits_that_it_has_groups_for(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(60, size=300)
    labels = rng.geometric(0.3, 60)[groups]
    parts = deal(text(groups), text(labels), SPLITS, seed, NEEDS)
    assert len(set(zip(groups, parts, strict=True))) == len(set(groups))
    for label in set(labels):
        assert set(parts[labels == label]) == set(NEEDS[: len(set(groups[labels == label]))])
    order = rng.permutation(300)
    assert (deal(text(groups[order]), text(labels[order]), SPLITS, seed, NEEDS) == parts[order]).all()


def test_groups_of_several_classes_cover_the_splits_where_any_dealing_can():
    every, possible = np.eye(3, dtype=int)[list(itertools.product(range(3), repeat=7))], 0  # (dealings, groups, parts)
    for seed in range(150):
        holds = np.random.default_rng(seed).random((7, 3)) < 0.55  # (groups, classes)
        if (every.transpose(0, 2, 1) @ holds).all(axis=(1, 2)).any():
            groups, labels = np.nonzero(holds)
            parts, possible = deal(text(groups), text(labels), SPLITS, seed, NEEDS), possible + 1
            assert len(set(zip(labels, parts, strict=True))) == 9
    assert possible > 50


def test_each_of_several_labels_reaches_every_split():
    labels = ["a"] * 40 + ["a;b"] * 40 + ["a; rare", "b;rare", "a;b;rare"]
    for seed in range(10):
        assert set(deal(text(range(83)), text(labels), SPLITS, seed, NEEDS)[-3:]) == {0, 1, 2}


def test_shares_hold_for_few_classes_and_add_up_over_many():
    assert np.bincount(deal(text(range(500)), text(np.arange(500) % 5), SPLITS, 0, NEEDS)).tolist() == [400, 50, 50]
    parts = deal(text(range(7000)), text(np.arange(7000) % 500), SPLITS, 0, NEEDS)  # 1.4 groups are a tenth
    assert np.bincount(parts) / 7000 == pytest.approx(SPLITS, abs=0.01)


def test_rows_that_come_one_at_a_time_keep_the_shares_and_move_none():
    groups, labels, parts = text(range(200)), text(np.arange(200) % 2), np.zeros(0, int)
    for count in range(1, 201):
        grown = deal(groups[:count], labels[:count], (0.6, 0.2, 0.2), 0, NEEDS, np.append(parts, FREE))
        assert (grown[:-1] == parts).all()
        parts = grown
    assert np.bincount(parts) / 200 == pytest.approx((0.6, 0.2, 0.2), abs=0.08)
