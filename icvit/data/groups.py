"""Which rows must stay on one side of any split: those of a group, of a well, of a file, and equal images."""

import re
from collections.abc import Collection, Iterable, Sequence
from string import ascii_lowercase
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icvit.data.digests import varies
from icvit.data.shards import USER_COLUMN_PREFIX, Source
from icvit.errors import UserError, require, suggest

Text: TypeAlias = pa.Array | pa.ChunkedArray

# Of column names in lower case, without punctuation and without CellProfiler's prefixes.
PLATE = r"(assay)?plate(id|name|barcode|number|num|no)?|barcode"
WELL = r"(plate|assay|dest(ination)?)?well(s|id|name|label|address|position|pos|location|index|number|num|no)?"
NO_WELL = pa.array(["", "na", "n/a", "nan", "none", "null", "-"])
WELL_ROW, WELL_COLUMN = r"(well)?row", r"(well)?col(umn)?"
CUT_MARKS = r"(#([sntz]\d+|y-?\d+x-?\d+(-\d+)?))+$"  # what an id has after its image's path


class Tie(NamedTuple):
    """Rows with an equal key belong together."""

    rows: np.ndarray
    keys: np.ndarray  # numbered from 0
    reason: str  # completes "these two rows ..."


def numbered(values: Text) -> tuple[np.ndarray, pa.Array]:
    """Each value's place among the distinct ones, and those in order."""
    distinct = values.unique().sort()
    return pc.index_in(values, distinct).to_numpy().astype(np.int64), distinct


def tie(keys: Text, reason: str) -> Tie:
    """Of a column with a key, a list of keys or null in each row."""
    keys = pa.chunked_array([keys]).combine_chunks() if isinstance(keys, pa.Array) else keys.combine_chunks()
    if pa.types.is_list(keys.type):
        rows, keys = pc.list_parent_indices(keys).to_numpy(), keys.flatten()
    else:
        rows, keys = np.flatnonzero(keys.is_valid().to_numpy(zero_copy_only=False)), keys.drop_null()
    return Tie(rows, keys.dictionary_encode().indices.to_numpy(), reason)


def same_file(rows: pa.Table) -> list[Tie]:
    """Shards of the first release record no `files`, so there the path as listed must do."""
    keys = [rows["files"], *([image_paths(rows)] if rows["files"].null_count else [])]
    return [tie(column, "come from the same file") for column in keys]


def same_pixels(rows: pa.Table, flat_too: np.ndarray | bool = False) -> Tie:
    digests = rows["pixels"].fill_null(0).to_numpy()
    counted = (varies(digests) | flat_too) & rows["pixels"].is_valid().to_numpy()
    return tie(pa.array(digests, mask=~counted), "have equal pixels")


def image_paths(rows: pa.Table) -> Text:
    return pc.replace_substring_regex(rows["id"], CUT_MARKS, "")


def crossings(link: Tie, sides: np.ndarray) -> np.ndarray:
    """(m, 2): each row that is on another side than the first row with its key, and that row."""
    _, places, keys = np.unique(link.keys, return_index=True, return_inverse=True)
    pairs = np.stack([link.rows, link.rows[places][keys]], axis=1)
    return pairs[sides[pairs[:, 0]] != sides[pairs[:, 1]]]


def joined(groups: Text, wells: Text | None, ties: Sequence[Tie]) -> pa.Array:
    """(n,): a name that each row shares with all that are tied to it, directly or through others.

    It is the least name of a well or group in it, whichever is larger, so it does not change when one row leaves.
    """
    from scipy.sparse import coo_array, csgraph  # slow to import, and plain packing does without

    count, names = len(groups), groups
    if wells is not None:
        in_well, in_group = (_sizes(column.fill_null("")) for column in (wells, groups))
        names = pc.coalesce(pc.if_else(pa.array(in_well >= in_group), wells, groups), groups)
    links = [tie(column, "") for column in (groups, wells) if column is not None] + list(ties)
    starts = np.cumsum([count, *(len(link.keys) and link.keys.max() + 1 for link in links)])  # keys are nodes too
    rows = np.concatenate([link.rows for link in links])
    keys = np.concatenate([link.keys + start for link, start in zip(links, starts, strict=False)])
    graph = coo_array((np.ones(len(rows), bool), (rows, keys)), shape=(starts[-1],) * 2)
    units = csgraph.connected_components(graph, directed=False)[1][:count]
    name_of, distinct = numbered(names)
    least = np.full(count, len(distinct))
    np.minimum.at(least, units, name_of)
    return distinct.take(least[units])


def _sizes(values: Text) -> np.ndarray:
    keys = tie(values, "").keys
    return np.bincount(keys)[keys]


def unified(values: Text) -> Text:
    """One spelling for the names that people and spreadsheets mean alike: A01 and a1, 7 and 7.0, 1,001 and 1001."""
    plain = pc.replace_substring_regex(pc.utf8_lower(values), r"^(\d{1,3})[.,\pZ](\d{3})($|/)", r"\1\2\3")
    whole = pc.replace_substring_regex(plain, r"[.,]0+($|/)", r"\1")
    return pc.replace_substring_regex(whole, r"(^|[^\d.,])0+(\d)", r"\1\2")


def stated_groups(rows: pa.Table) -> Text:
    """The `group` column. Where none was given it holds a path, whose spelling is exact."""
    return pc.if_else(pc.equal(rows["group"], image_paths(rows)), rows["group"], unified(rows["group"]))


def column_like(form: str, names: Iterable[str]) -> list[str]:
    """The shortest name of that `form`, if there is one."""
    plain = {name: re.sub(r"^(image)?(meta(data)?)?", "", re.sub(r"[\W_]", "", name.lower())) for name in names}
    return sorted((name for name in plain if re.fullmatch(form, plain[name])), key=lambda name: len(plain[name]))[:1]


def well_columns(names: Collection[str]) -> list[str]:
    """The columns that name a row's well: its plate, if there is one, then the well or its row and column."""
    plate, well, row, column = (column_like(form, names) for form in (PLATE, WELL, WELL_ROW, WELL_COLUMN))
    if well:
        return plate + well
    # A bare `row` and `column` may be those of a pixel or a tile.
    return plate + row + column if row and column and (plate or row[0].lower() != "row") else []


def well_name(*parts: str) -> str:
    """`b3` for B03, b-3 and r02c03, and for a row B or 2 with a column 3. Other names are only put in lower case."""
    typed = " ".join(part.strip().lower() for part in parts)
    if lettered := re.fullmatch(r"([a-z]{1,2})[\s_:.-]*(\d{1,3})([.,]0+)?", typed):
        return f"{lettered[1]}{int(lettered[2])}"
    counted = re.fullmatch(r"r?(\d{1,2})(?:[.,]0+)?[ c](\d{1,3})([.,]0+)?", typed)
    if counted and 1 <= (row := int(counted[1])) <= 52:
        return f"{'a' * (row > 26)}{ascii_lowercase[(row - 1) % 26]}{int(counted[2])}"
    return typed


def wells_of(rows: pa.Table) -> Text | None:
    """(n,): such as `plate7/b2`, or null. Appended rows may spell the columns otherwise."""
    columns, found = user_columns(rows), []
    while names := well_columns(columns):
        *plate, last = (rows[USER_COLUMN_PREFIX + name] for name in names)
        # Merged cells are saved with the first row alone filled in. Without its plate, a well is only larger.
        absent = pc.is_in(pc.utf8_lower(last), NO_WELL)
        filled = [cells for cells in plate if not pc.any(pc.and_not(pc.equal(cells, ""), absent)).as_py()]
        found.append(pc.if_else(absent, None, unified(_slashed([*filled, last]))))
        spent = [names[-1], *(name for name, cells in zip(names, plate, strict=False) if cells.null_count)]
        columns = [name for name in columns if name not in spent]
    return pc.coalesce(*found) if found else None


def _slashed(columns: Sequence[Text]) -> Text:
    return pc.binary_join_element_wise(*columns, pa.scalar("/", columns[0].type))


def user_columns(rows: pa.Table) -> list[str]:
    return [name.removeprefix(USER_COLUMN_PREFIX) for name in rows.column_names if name.startswith(USER_COLUMN_PREFIX)]


def find_column(typed: str, names: Iterable[str]) -> str | None:
    """In any case, and with or without `Metadata_`."""
    known = {name.lower(): name for name in names}
    plain = typed.lower().removeprefix("metadata_")
    return next((known[form] for form in (typed.lower(), plain, f"metadata_{plain}") if form in known), None)


def grouped_rows(source: Source, columns: str | None = None) -> pa.Table:
    """The source's rows, with `pixels` and `files`, and with all that belong together in one `group`.

    The user's `columns` take the place of the packed groups and wells. `stated_group` and `well` are a row's own,
    before any are joined, and `finer_group` is the packed one with only equal images joined to it.
    """
    rows = source.identified_table()
    packed = stated_groups(rows)
    groups = _groups_by(rows, columns, source.name) if columns else packed
    wells = _binding_wells(rows) if source.manifest.by_wells and not columns else None
    ties = [same_pixels(rows), *same_file(rows)]
    units = joined(groups, wells, ties)
    rows = rows.append_column("stated_group", groups).append_column("finer_group", joined(packed, None, ties[:1]))
    rows = rows.append_column("well", pa.nulls(len(rows), pa.string()) if wells is None else wells)
    return rows.set_column(rows.column_names.index("group"), "group", units)


def _binding_wells(rows: pa.Table) -> Text | None:
    """Splits may cut through wells if the table states other groups, or if a well does not give the class away."""
    if (wells := wells_of(rows)) is None:
        return None
    link = tie(wells, "")
    cut = wells.take(crossings(link, numbered(rows["split"])[0])[:, 0]).unique()
    if not len(cut):
        return wells
    mixed = wells.take(crossings(link, numbered(rows["label"].fill_null(""))[0])[:, 0]).unique()
    ungrouped = pc.all(pc.equal(rows["group"], image_paths(rows))).as_py()
    return wells if ungrouped and pc.mean(pc.is_in(cut, mixed)).as_py() <= 0.5 else None


def _groups_by(rows: pa.Table, columns: str, source_name: str) -> Text:
    cells = [
        image_paths(rows)
        if typed.lower() == "path"
        else unified(filled_column(rows, typed, f"group={columns}", source_name))
        for typed in map(str.strip, columns.split(","))
    ]
    return _slashed(cells)


def filled_column(rows: pa.Table, typed: str, setting: str, source_name: str) -> pa.ChunkedArray:
    """The column that the user named in a `setting`."""
    known = {name: name for name in ("label", "group")}
    known |= {name: USER_COLUMN_PREFIX + name for name in user_columns(rows)}
    if (name := find_column(typed, known)) is None:
        raise UserError(f"{setting}: {source_name} has no column '{typed}'. {suggest(typed, known)}")
    filled = all(rows[known[name]].unique().to_pylist())
    require(filled, f"{setting}: '{name}' is empty for some rows of {source_name}. Fill it in.")
    return rows[known[name]]
