"""Every treatment's score, corrected for their number."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import false_discovery_control

from icvit.console import progress
from icvit.errors import require
from icvit.profiling.layout import Layout, members
from icvit.profiling.retrieval import MAX_POOL, Pool, Score, count_arrangements, permutation_test

FALSE_DISCOVERY_RATE = 0.05
LEAST_DRAWS, MOST_DRAWS = 10_000, 100_000

Result = dict[str, Any]


@dataclass(frozen=True)
class Screen:
    features: np.ndarray  # (profiles, features)
    layout: Layout
    treatments: np.ndarray  # (profiles,) places in `names`; -1 for controls and rows without a treatment
    names: Sequence[str]
    controls: np.ndarray | None  # (profiles,) bool: those to score against. Without any, all other treatments are


def rank_treatments(screen: Screen, across_plates: bool, seed: int) -> Result | None:
    """Replicates are sought in other wells, or on other plates. None if no treatment has any there."""
    apart = screen.layout.plates if across_plates else screen.layout.wells
    treated = np.flatnonzero(screen.treatments >= 0)
    replicated = [treated[rows] for rows in members(screen.treatments[treated]) if np.ptp(apart[treated[rows]])]
    replicated.sort(key=lambda rows: np.unique(screen.layout.plates[rows]).tolist())  # these may share a pool
    # Enough for one treatment alone to stay significant after the correction.
    draws = int(np.clip(2 * len(replicated) / FALSE_DISCOVERY_RATE, LEAST_DRAWS, MOST_DRAWS)) - 1
    scorer, entries = _Scorer(screen, apart, draws), []
    with progress("Scoring across plates" if across_plates else "Scoring", len(replicated)) as advance:
        for rows in replicated:
            number = screen.treatments[rows[0]]
            if score := scorer.score(rows, np.random.default_rng([seed, number])):
                wells, plates = (len(np.unique(of[rows])) for of in (screen.layout.wells, screen.layout.plates))
                entries.append({"treatment": screen.names[number], "wells": wells, "plates": plates} | score._asdict())
            advance()
    return _summary(entries) if entries else None


def _summary(entries: list[Result]) -> Result:
    for entry, q in zip(entries, false_discovery_control([entry["p"] for entry in entries]), strict=True):
        entry |= {"q": float(q), "significant": bool(q <= FALSE_DISCOVERY_RATE)}
    entries.sort(key=lambda entry: (not entry["significant"], -entry["map"], entry["p"], entry["treatment"]))
    return {
        "map": float(np.mean([entry["map"] for entry in entries])),
        "chance": float(np.mean([entry["chance"] for entry in entries])),
        "significant": sum(entry["significant"] for entry in entries),
        "false_discovery_rate": FALSE_DISCOVERY_RATE,
        "smallest_p": min(entry["smallest_p"] for entry in entries),
        "treatments": entries,
    }


class _Scorer:
    """Scores a treatment among its rivals on its own plates."""

    def __init__(self, screen: Screen, apart: np.ndarray, draws: int) -> None:
        self.screen, self.apart, self.draws = screen, apart, draws
        rivals = screen.treatments >= 0 if screen.controls is None else screen.controls
        self.rivals = [rows[rivals[rows]] for rows in members(screen.layout.plates)]
        # What is dealt is a well, or in a pooled screen one treatment's part of it.
        self.units = screen.layout.wells * (len(screen.names) + 1) + screen.treatments
        self.last: tuple[np.ndarray, Pool] | None = None

    def score(self, own: np.ndarray, rng: np.random.Generator) -> Score | None:
        """None if it has its plates to itself."""
        plates = self.screen.layout.plates
        rows = np.unique(np.concatenate([own, *(self.rivals[plate] for plate in np.unique(plates[own]))]))
        require(
            len(rows) <= MAX_POOL,
            f"'{self.screen.names[self.screen.treatments[own[0]]]}' would be ranked among {len(rows):,} profiles, "
            f"above the limit of {MAX_POOL:,}. Make fewer with --by plate,well, or rank against a --control.",
        )
        _, first, units = np.unique(self.units[rows], return_index=True, return_inverse=True)
        taken = np.isin(rows[first], own)
        strata = [(wells, int(taken[wells].sum())) for wells in members(plates[rows[first]])]
        if count_arrangements(strata) == 1:
            return None
        if self.last is None or not np.array_equal(self.last[0], rows):
            self.last = rows, Pool(self.screen.features[rows], units, self.apart[rows])
        return permutation_test(self.last[1], np.flatnonzero(taken), strata, self.draws, rng)
