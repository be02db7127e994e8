"""What a screen's layout cannot show, however good its features are."""

import math
from collections.abc import Iterator

import numpy as np

from icvit.profiling.layout import Layout, members
from icvit.profiling.ranking import FALSE_DISCOVERY_RATE, Result


def too_few_wells(result: Result) -> Iterator[str]:
    smallest, count = result["smallest_p"], len(result["treatments"])
    needed = math.ceil(smallest * count / FALSE_DISCOVERY_RATE - 1e-9)  # by Benjamini and Hochberg's rule
    if needed > 1:
        outcome = (
            "nothing can be significant however strong"
            if needed > count
            else f"of {count:,} treatments either none is significant or at least {needed:,}. A few hits would be "
            "missed: go by their mAP"
        )
        yield f"With so few wells, no p can be below {smallest:.2g}, so {outcome}."


def confounded_positions(
    layout: Layout, grid: np.ndarray | None, treatments: np.ndarray, controls: np.ndarray
) -> Iterator[str]:
    """`grid` is each profile's row and column. The test takes a plate's wells to be alike but for their treatment."""
    if (positions := layout.positions) is None:
        return
    replicated = [rows for rows in members(treatments) if treatments[rows[0]] >= 0 and np.ptp(layout.wells[rows])]
    if fixed := sum(not np.ptp(positions[rows]) for rows in replicated):
        yield (
            f"{fixed:,} of {len(replicated):,} treatments have the same well on every plate, so their effect cannot be "
            "told from that of the position."
        )
    if grid is None or len(np.unique(positions[controls])) < 2:
        return
    for noun, lines in zip(("rows", "columns"), grid.T, strict=True):
        if not np.isin(lines[controls], lines[treatments >= 0]).any():
            yield (
                f"The controls have {noun} of their own, so an edge effect or a gradient across the plate would make "
                "every treatment significant."
            )
