"""Single cells of the Human Protein Atlas (SubCell's HPAv23 crops): four-plane PNGs, several labels each."""

from collections import Counter
from pathlib import Path

from icvit.console import say
from icvit.errors import UserError, require
from icvit.packing.benchmarks.downloads import expect, read_rows
from icvit.packing.entries import Entry
from icvit.packing.listings.tables import read_text
from icvit.packing.origins import File
from icvit.packing.splits import split_named

CHANNELS = ("nucleus", "er", "microtubules", "protein")  # red, green, blue, alpha
NAME_COLUMNS = ("if_plate_id", "position", "sample", "cell_id")
LISTS = "_antibodies.txt"


def list_hpa(root: Path) -> list[tuple[str, list[Entry]]]:
    """An antibody is a group, so that its cells stay in one split."""
    table = expect(root / "metadata.csv", "Name the folder that holds it and a folder for each plate.")
    splits, folder, entries, left_out = _listed_splits(root), root.absolute(), [], Counter[str]()
    for _, row in read_rows(table, [*NAME_COLUMNS, "antibody", "locations"]):
        parts = [row[column].removesuffix(".0") for column in NAME_COLUMNS]  # pandas saves whole numbers so
        path, antibody = f"{parts[0]}/{'_'.join(parts)}_cell_image.png", row["antibody"]
        label = ";".join(sorted({name.strip() for name in row["locations"].split(",")} - {""}))
        if not (label and antibody):
            left_out["cells without a location or an antibody"] += 1
        elif splits and antibody not in splits:
            left_out[f"cells whose antibody is in no *{LISTS}"] += 1
        else:
            columns = dict(zip(NAME_COLUMNS, parts, strict=True)) | {"antibody": antibody}
            file = File(f"{folder}/{path}")
            entries.append(Entry(path, (file,), label, splits.get(antibody), antibody, CHANNELS, columns=columns))
    for reason, count in left_out.items():
        say(f"Left out {count:,} {reason}.")
    require(entries, f"No cell of {table} is left to pack. Check its columns `locations` and `antibody`.")
    return [("", entries)]


def _listed_splits(root: Path) -> dict[str, str]:
    """Each antibody's split, from files such as `train_antibodies.txt`."""
    splits: dict[str, str] = {}
    for path in sorted(root.glob(f"[!.]*{LISTS}")):
        if (split := split_named(path.name.removesuffix(LISTS))) is None:
            raise UserError(f"{path} names no split. Begin its name with train, val or test.")
        for antibody in filter(None, map(str.strip, read_text(path).splitlines())):
            earlier = splits.setdefault(antibody, split)
            require(earlier == split, f"{path}: {antibody} is also listed for {earlier}. Keep it in one list.")
    return splits
