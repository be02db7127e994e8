"""`icvit profile`: a table of cells in, profiles of wells and a ranking of treatments out."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from icvit import __version__
from icvit.console import say
from icvit.errors import UserError, require, suggest
from icvit.files import Addresses, address_digest, atomic, each_address
from icvit.inference.feature_tables import PROFILE_KEY, FeatureTable, shards_note
from icvit.profiling import ranking_file
from icvit.profiling.aggregation import STATISTICS
from icvit.profiling.design import Design
from icvit.profiling.profiles import make_profiles
from icvit.profiling.stacking import open_tables

FORMAT_VERSION = 1


def profile(
    cells: Addresses,
    *,
    by: str | Sequence[str],
    out: str | Path,
    control: str | Sequence[str] | None = None,
    match: str | Sequence[str] | None = None,
    aggregate: str = "median",
    whiten: bool = True,
    plate: str | None = None,
    well: str | None = None,
    ranking: str | Path | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the profiles of one or more tables, and return what `--json` prints. The options are the command's."""
    out, ranking = Path(out).expanduser(), Path(ranking).expanduser() if ranking else None
    require(aggregate in STATISTICS, f"--aggregate {aggregate} is not known. {suggest(aggregate, STATISTICS)}")
    require(seed >= 0, f"--seed must be at least 0, not {seed}.")
    require(match or not ranking, "--ranking needs --match, the column that replicates share.")
    require(isinstance(cells, str | Path | Sequence), "profile takes the paths of tables. Save yours as Parquet.")
    paths = [Path(path).expanduser() for path in each_address(cells)]
    table, origin = open_tables(paths), " ".join(sorted(map(address_digest, paths)))
    controls = [control] if isinstance(control, str) else control or []
    design = Design.parse(table, by, controls, match, plate, well)
    _check_replaceable(out, paths, origin, overwrite)
    if ranking:
        ranking_file.check_replaceable(ranking)
        require(overwrite or out.exists() or not ranking.exists(), f"{ranking} ranks other profiles. Pass --overwrite.")
    profiles = make_profiles(table, design, aggregate, whiten, seed)
    record = {
        "format_version": FORMAT_VERSION,
        "icvit_version": __version__,
        "of": origin,
        "embedding": table.embedding(),
        "settings": asdict(design) | {"aggregate": aggregate, "whiten": whiten, "seed": seed},
        "result": profiles.result,
    }
    with atomic(out) as partial:
        notes = {PROFILE_KEY: json.dumps(record).encode()} | shards_note(table.shards(), out)
        written = profiles.table().replace_schema_metadata(notes)
        pq.write_table(written, partial, use_dictionary=False)
    if ranking:
        ranking_file.write_ranking(ranking, profiles.result)
    say(f"Wrote {len(written):,} profiles of {len(profiles.features):,} features to {out}")
    return profiles.result


def _check_replaceable(out: Path, paths: list[Path], origin: str, overwrite: bool) -> None:
    """Profiles of the same table are soon made again, so they give way without `overwrite`."""
    require(out.suffix == ".parquet", f"--out {out} must end in .parquet.")
    if out.exists():
        record = {}
        with suppress(UserError):
            record = FeatureTable(out).record(PROFILE_KEY)
        require(
            record and not any(map(out.samefile, paths)),
            f"{out} is not this command's to replace. Choose another --out.",
        )
        require(
            overwrite or record["of"] == origin,
            f"{out} holds the profiles of another table. Choose another --out, or replace it with --overwrite.",
        )
