"""`icvit report TABLE.parquet`: the page on which to explore cells or profiles."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import to_hex

from icvit.console import say
from icvit.data.shards import Source
from icvit.errors import UserError, require
from icvit.files import Addresses
from icvit.inference.feature_tables import PREFIX, PROFILE_KEY, FeatureTable, as_text, plain_name
from icvit.packing.sources import open_shards, open_sources
from icvit.profiling.exploration import Exploration
from icvit.profiling.layout import ID
from icvit.profiling.ranking_file import ranking_rows
from icvit.reporting.explorer.page import render, shaded_column, text_column
from icvit.reporting.explorer.thumbnails import Thumbnails, draw_thumbnails
from icvit.reporting.pictures import COLOURS

SHADED_VALUES = 2_000_000  # of features, that the page holds to colour by
COMPONENTS_SHOWN = 5


def explorer_page(path: Path, data: Addresses, pictures: int | None) -> str:
    """The pictures are of `data`, or else of the shards that were embedded, if those are still there."""
    require((pictures or 0) >= 0, f"--pictures must be at least 0, not {pictures}.")
    table, notes = FeatureTable(path), list[str]()
    source = None if pictures == 0 else _source(table, data, notes)
    seen = Exploration.of(table)
    thumbnails = _thumbnails(seen, source, pictures, notes) if source else None
    content = _content(seen, notes)
    if thumbnails and seen.settings:
        content["summary"] += ", each shown by a typical cell"
    for note in notes:
        say(note)
    result = table.record(PROFILE_KEY).get("result", {})
    if "treatments" in result:
        ranking = {"rows": ranking_rows(result), "against": result["against"], "rate": result["false_discovery_rate"]}
        content["ranking"] = ranking
    return render(path.name, content | {"notes": [*result.get("notes", ()), *notes]}, thumbnails)


def _id_column(table: FeatureTable) -> str:
    return next((name for name in (f"{PREFIX}typical_id", ID) if name in table.metadata), "")


def _source(table: FeatureTable, data: Addresses, notes: list[str]) -> Source | None:
    if not _id_column(table):
        require(not data, f"{table.path} has no column {ID} by which to find its images. Leave --data out.")
        notes.append("No pictures, as the rows have no ids. Profiles of several tables keep none.")
        return None
    sources, embedded = open_sources(data), table.embedding().get("data", {})
    sources = [source for source in sources if source.fingerprint == embedded.get("fingerprint")] or sources
    require(len(sources) <= 1, f"--data holds several sources. Name the one that {table.path} was made of.")
    if not sources and (folder := table.shards()):
        with suppress(UserError):
            sources = [source for source in open_shards(folder) if source.fingerprint == embedded.get("fingerprint")]
    if not sources:
        notes.append(
            "No pictures, as the shards have moved or changed, or their place is not known. Give them with --data."
        )
    return next(iter(sources), None)


def _thumbnails(seen: Exploration, source: Source, most: int | None, notes: list[str]) -> Thumbnails:
    channels = seen.table.embedding().get("data", {}).get("channels", [])
    thumbnails = draw_thumbnails(source, as_text(seen.columns[_id_column(seen.table)]), channels, most)
    if (count := np.sum(thumbnails.places >= 0)) < len(seen.rows):
        notes.append(f"{count:,} of {len(seen.rows):,} points have a picture. --pictures N sets how many.")
    return thumbnails


def _content(seen: Exploration, notes: list[str]) -> dict[str, Any]:
    count, table, width = len(seen.rows), seen.table, len(seen.table.features)
    noun, names = "profiles" if seen.settings else "samples", [*seen.treatment, *seen.places.plate, *seen.places.well]
    if count < table.rows:
        notes.append(f"The page shows a random {count:,} of the {table.rows:,} rows.")
    if seen.searched_width < width:
        notes.append(f"Neighbours are by the first {seen.searched_width} principal components.")
    say(f"Mapping {count:,} {noun}")
    shaded = list(enumerate(table.features[: SHADED_VALUES // count]))
    return {
        "count": count,
        "rows": seen.rows,
        "noun": noun,
        "summary": f"{count:,} {noun} with {width:,} features",
        "columns": [text_column(name, as_text(cells), name in names) for name, cells in seen.columns.items()],
        "components": [shaded_column(f"PC {n + 1}", pc) for n, pc in enumerate(seen.components.T[:COMPONENTS_SHOWN])],
        "features": [shaded_column(f"{name} (scaled)", seen.values[:, n]) for n, name in shaded],
        "treatment": seen.treatment,
        "whereabouts": [*seen.places.plate, *seen.places.well] or [name for name in (ID,) if name in seen.columns],
        "controls": [(PREFIX + plain_name(name), value.lower()) for name, value in seen.settings.get("controls", ())],
        "maps": {name: {"x": places[:, 0], "y": places[:, 1]} for name, places in seen.maps().items()},
        "neighbours": {
            name: {"rows": found.rows, "percent": (100 * found.similarities).round().astype(int)}
            for name, found in seen.neighbours().items()
        },
        "plates": seen.plates(),
        "shares": seen.shares(),
        "palette": [colour for colour in COLOURS if len(set(matplotlib.colors.to_rgb(colour))) > 1],  # grey is taken
        "ramp": [to_hex(colour) for colour in matplotlib.colormaps["viridis"](np.linspace(0, 1, 48))],
    }
