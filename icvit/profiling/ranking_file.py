"""The ranked treatments as rows, for a spreadsheet or a page."""

from pathlib import Path
from typing import Any

from icvit.errors import require
from icvit.files import write_csv
from icvit.profiling.ranking import Result

SCORES = ("map", "chance", "p", "smallest_p", "q", "significant")
HEADER = ("treatment", "wells", "plates", *SCORES, *(f"across_plates_{key}" for key in SCORES))


def ranking_rows(result: Result) -> list[dict[str, Any]]:
    """Best first. A treatment that lies on one plate has None for its scores across plates."""
    across = {entry["treatment"]: entry for entry in (result["across_plates"] or {}).get("treatments", ())}
    return [
        entry | {f"across_plates_{key}": across.get(entry["treatment"], {}).get(key) for key in SCORES}
        for entry in result["treatments"]
    ]


def check_replaceable(path: Path) -> None:
    require(path.suffix.lower() == ".csv", f"--ranking {path} must end in .csv.")
    if path.exists():
        with path.open(encoding="utf-8", errors="replace") as file:
            ours = file.readline(1000).replace('"', "").strip() == ",".join(HEADER)
        require(ours, f"{path} exists and icvit did not write it. Choose another --ranking.")


def write_ranking(path: Path, result: Result) -> None:
    write_csv(path, [HEADER, *([row[key] for key in HEADER] for row in ranking_rows(result))])
