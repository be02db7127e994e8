"""Train, val and test, with all that belong together on one side, also between new rows and packed ones."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icvit.data import groups
from icvit.data.dealing import FREE, deal
from icvit.data.shards import USER_COLUMN_PREFIX, concatenated
from icvit.errors import UserError, require
from icvit.packing.entries import Entry
from icvit.packing.options import SPLITS, Options
from icvit.packing.origins import Origin

SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
NEEDS = ("train", "test", "val")  # the order in which a class with few groups serves them
ROWS = pa.schema(
    dict.fromkeys(("id", "label", "split", "group", "well"), pa.string())
    | {"files": pa.list_(pa.uint64()), "pixels": pa.uint64()}
)

Files = Mapping[tuple[Origin, ...], tuple[int, ...]]  # the identities of each entry's origins


def split_named(text: str) -> str | None:
    return SPELLINGS.get(text.lower())


class Splits:
    """The rows that a set holds already, then one for each new entry."""

    def __init__(
        self,
        entries: Sequence[Entry],
        files: Files,
        packed: pa.Table | None,
        options: Options,
        by_wells: bool,
    ) -> None:
        """`packed` is the set's identified table."""
        require(
            not (options.split and any(entry.split for entry in entries)),
            "The images have their splits already, and --split would draw others. Leave it out.",
        )
        self.entries, self.options = entries, options
        parts = [_listed(entries, files, None if options.split else "train")]
        parts = parts if packed is None else [packed, *parts]
        self.rows = concatenated([_with_wells(part, by_wells) for part in parts])
        self.packed = len(self.rows) - len(entries)

    def assign(self, written: pa.Table | None = None) -> list[Entry]:
        """Every entry with its group and split. `written` has each sample's `entry` and `pixels`, once known."""
        if self.options.split:
            splits = self._draw(written)
        else:
            self._check_stated()
            splits = self.rows["split"][self.packed :].to_pylist()
        return [
            replace(entry, group=entry.group or entry.image, split=split)
            for entry, split in zip(self.entries, splits, strict=True)
        ]

    def copies(self, written: pa.Table) -> dict[str, str]:
        """By id, the written samples that equal an earlier one in another split, each with what to say about it."""
        columns = ["id", "split", "pixels"]
        rows = concatenated([self.rows[: self.packed].select(columns), written.select(columns)])
        pairs = groups.crossings(groups.same_pixels(rows), groups.numbered(rows["split"])[0])
        pairs = pairs[pairs[:, 0] >= self.packed]
        return {
            copy["id"]: f"{copy['id']} in {copy['split']} has the same pixels as {first['id']} in {first['split']}, "
            "which would inflate scores. Keep one, or put both in one split."
            for copy, first in zip(*(rows.take(side).to_pylist() for side in pairs.T), strict=True)
        }

    def repeats(self, written: pa.Table) -> dict[str, str]:
        """By id, the written samples that the set holds already, from the same file under another path."""
        old = self.rows[: self.packed]
        written = written.filter(pc.is_in(written["pixels"], old["pixels"]))
        old = old.filter(pc.is_in(old["pixels"], written["pixels"]))
        known = {
            (row["pixels"], tuple(row["files"] or _file_name(row["id"])), _cut(row["id"])): row["id"]
            for row in old.to_pylist()
        }
        files, found = self.rows["files"][self.packed :].take(written["entry"]).to_pylist(), {}
        for row, keys in zip(written.to_pylist(), files, strict=True):
            for file in (keys, _file_name(row["id"])):  # the first release recorded no files
                if first := known.get((row["pixels"], tuple(file), _cut(row["id"]))):
                    found[row["id"]] = f"{row['id']} is in the set already, as {first}. Leave its row out."
        return found

    def _draw(self, written: pa.Table | None) -> list[str]:
        rows, shares = self.rows, {name: share for name, share in zip(SPLITS, self.options.split, strict=True) if share}
        names, ties = list(shares), groups.same_file(rows)
        if written is not None:
            ties.append(self._same_pixels(written))
        wells = pc.if_else(pc.is_in(rows["well"], self._cut_wells()), None, rows["well"])
        units = groups.joined(groups.stated_groups(rows), wells, ties)
        fixed = pc.index_in(rows["split"], pa.array(names)).fill_null(FREE).to_numpy()
        self._check_no_bridge(units, wells, fixed)
        count = len(units.unique())
        by_wells = rows["well"].null_count < len(rows)
        finer = "A well is one group; to split within wells, pass --group path. " if by_wells else ""
        require(
            self.packed or count >= len(shares),
            f"--split needs at least {len(shares)} groups and there are {count}. {finer}Equal images and the tiles, "
            "planes and crops of an image stay together, so add images or choose a finer --group.",
        )
        needs = [names.index(name) for name in NEEDS if name in shares]
        parts = deal(units, rows["label"], list(shares.values()), self.options.seed, needs, fixed)
        if len(shares) > 1 and (parts == needs[0]).all() and not self.packed:
            require(not by_wells, f"--split cannot spare a group of any class from {names[needs[0]]}. {finer}".strip())
            unlabelled = pa.nulls(len(rows), pa.string())  # each class is a group, so whole classes are held out
            parts = deal(units, unlabelled, list(shares.values()), self.options.seed, needs)
        return [names[part] for part in parts[self.packed :].tolist()]

    def _same_pixels(self, written: pa.Table) -> groups.Tie:
        """Flat images count where they stand alone. Within wells or fields, they would chain those together."""
        owners = np.concatenate([np.arange(self.packed), self.packed + written["entry"].to_numpy()])
        samples = concatenated([part.select(["id", "pixels"]) for part in (self.rows[: self.packed], written)])
        alone = pc.and_(
            pc.equal(samples["id"], self.rows["group"].take(owners)), self.rows["well"].take(owners).is_null()
        )
        link = groups.same_pixels(samples, flat_too=alone.to_numpy())
        return link._replace(rows=owners[link.rows])

    def _check_no_bridge(self, units: pa.Array, wells: groups.Text, fixed: np.ndarray) -> None:
        """A new row cannot follow two packed rows that lie apart, unless they belonged together before it came."""
        old = self.rows[: self.packed]
        pairs = groups.crossings(groups.tie(units[: self.packed], ""), fixed)
        if not len(pairs):
            return
        before = groups.joined(
            groups.stated_groups(old), wells[: self.packed], [*groups.same_file(old), groups.same_pixels(old)]
        )
        apart = pairs[pc.not_equal(before.take(pairs[:, 0]), before.take(pairs[:, 1])).to_numpy(zero_copy_only=False)]
        for first, second in (old.take(pair).to_pylist() for pair in apart[:1]):
            new = pc.index(units[self.packed :], units[int(apart[0, 0])]).as_py()
            require(
                new < 0,
                f"{self.entries[new].id} belongs with both {first['id']} in {first['split']} and {second['id']} in "
                f"{second['split']}, by its group, well, file or pixels. Leave it out, or pack all with --overwrite.",
            )

    def _check_stated(self) -> None:
        rows, sides = self.rows, groups.numbered(self.rows["split"])[0]
        if not sides.any():
            return
        for link in (*groups.same_file(rows), groups.tie(groups.stated_groups(rows), ""), *self._kept_wells()):
            pairs = groups.crossings(link, sides)
            for row, other in (rows.take(pair).to_pylist() for pair in pairs[pairs[:, 0] >= self.packed][:1]):
                where = f"in both {other['split']} and {row['split']} (see {other['id']} and {row['id']})"
                if link.reason == "well":
                    raise UserError(
                        f"The well '{row['well']}' would be {where}, and the set keeps its wells whole. Put all its "
                        "rows in one split, or pass --group path to split within wells."
                    )
                what = "A file" if link.reason else f"The group '{row['group']}'"
                raise UserError(f"{what} is {where}, which would inflate scores. Put all its rows in one split.")

    def _kept_wells(self) -> list[groups.Tie]:
        """One table may state splits that cut wells. An addition may not be the first to, unless it has groups."""
        if self.rows["well"][: self.packed].null_count == self.packed or len(self._cut_wells()):
            return []
        return [] if any(entry.group for entry in self.entries) else [groups.tie(self.rows["well"], "well")]

    def _cut_wells(self) -> pa.Array:
        """Those that lie in several splits already, and so cannot say where a new row belongs."""
        old = self.rows[: self.packed]
        pairs = groups.crossings(groups.tie(old["well"], ""), groups.numbered(old["split"])[0])
        return old["well"].take(pairs[:, 0]).unique()


def _file_name(id: str) -> list[str]:
    return [id.rpartition("/")[2]]


def _cut(id: str) -> str:
    marks = re.search(groups.CUT_MARKS, id)
    return marks[0] if marks else ""


def _listed(entries: Sequence[Entry], files: Files, default_split: str | None) -> pa.Table:
    columns = {
        "id": [entry.id for entry in entries],
        "label": [entry.label for entry in entries],
        "split": [entry.split or default_split for entry in entries],
        "group": [entry.group or entry.image for entry in entries],
        "files": [files.get(entry.origins, ()) for entry in entries],
        "pixels": [None] * len(entries),
    }
    rows = pa.table({name: pa.array(cells, ROWS.field(name).type) for name, cells in columns.items()})
    for name in groups.well_columns(dict.fromkeys(name for entry in entries for name in entry.columns)):
        cells = pa.array([entry.columns.get(name) for entry in entries], pa.string())
        rows = rows.append_column(USER_COLUMN_PREFIX + name, cells)
    return rows


def _with_wells(rows: pa.Table, by_wells: bool) -> pa.Table:
    wells = groups.wells_of(rows) if by_wells else None
    return rows.append_column("well", pa.nulls(len(rows), pa.string()) if wells is None else wells).select(ROWS.names)
