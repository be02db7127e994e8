"""The listings of benchmarks as they are downloaded, and of other people's tars. docs/benchmarks.md has the layouts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from icvit.packing.benchmarks import chammi, chammi75, hpa, jumpcp, so2sat, tars
from icvit.packing.entries import Entry

FREE = ("channels", "tile", "nodata", "split", "group", "append", "skip_bad")


@dataclass(frozen=True)
class Format:
    listing: Callable[[Path], Iterable[tuple[str, list[Entry]]]]  # sources by name; the one of a plain set has none
    options: tuple[str, ...]  # those of `icvit shards` that apply. A published split takes none that changes its rows
    marker: str | None = None  # tells its download, whose images would else pack as a plain folder
    default_split: str | None = None  # for a listing without splits


FORMATS = {
    "chammi": Format(chammi.list_chammi, (), f"*/{chammi.METADATA}"),
    "chammi75": Format(chammi75.list_chammi75, ("tile", "split", "group", "append", "skip_bad"), chammi75.METADATA),
    "jumpcp": Format(jumpcp.list_jumpcp, ("name", "channels"), jumpcp.PLATE_MAPS),
    "so2sat": Format(so2sat.list_so2sat, ("name", "channels")),
    "hpa": Format(hpa.list_hpa, ("name", *FREE), default_split="80,10,10"),
    "webdataset": Format(tars.list_tars, ("name", "axes", "reduce", "as_stored", *FREE)),
}


def recognise(folder: Path) -> str | None:
    """The benchmark whose download this is, or one of whose parts."""
    if (folder / chammi.METADATA).exists():
        return "chammi"
    return next((name for name, known in FORMATS.items() if known.marker and any(folder.glob(known.marker))), None)
