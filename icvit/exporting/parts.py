"""A Parquet table written part by part, so that an interrupted job keeps the parts that it finished."""

import glob
import hashlib
import itertools
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from icvit.errors import require
from icvit.files import atomic

RECORD_KEY = b"icvit"

Record = dict[str, Any]


class PartedTable:
    """Jobs that write one table at once need no lock: each has its own parts, and the first to finish wins."""

    def __init__(self, out: Path, record: Record, deciding: Callable[[Record], Record], overwrite: bool) -> None:
        """`deciding` gives what in a record decides the rows, by name. Two are `data` and `weights`."""
        self.out, self.record, self.deciding = out, record, deciding
        self.metadata = {RECORD_KEY: json.dumps(record).encode()}
        self.folder = out.with_name(f".{out.name}.{hashlib.sha256(self.metadata[RECORD_KEY]).hexdigest()[:16]}.parts")
        self.parts = list(itertools.takewhile(Path.exists, map(self._part, itertools.count())))
        self.replaces = record_in(out) if overwrite else None

    def is_whole(self) -> bool:
        """Refuses a file that this job may not replace."""
        if not self.out.exists():
            return False
        found = record_in(self.out)
        require(found, f"{self.out} exists and icvit did not write it. Choose another --out.")
        theirs, ours = self.deciding(found), self.deciding(self.record)
        changed = [f"{key}: {theirs.get(key)} -> {value}" for key, value in ours.items() if theirs.get(key) != value]
        holds = found.get("holds", "features")
        opening = f"{self.out} holds other {holds}. Choose another --out, or replace it with --overwrite."
        require(not changed or found == self.replaces, "\n  ".join([opening, *changed]))
        return not changed

    def rows_done(self) -> int:
        return sum(pq.read_metadata(part).num_rows for part in self.parts)

    def add(self, table: pa.Table) -> None:
        self.parts.append(self._part(len(self.parts)))
        if not self.is_whole():
            with self._unless_overtaken(), atomic(self.parts[-1]) as partial:
                table = table.replace_schema_metadata(self.metadata)
                pq.write_table(table, partial, use_dictionary=False, compression="none", write_statistics=False)

    def finish(self, notes: dict[bytes, bytes]) -> None:
        """Join the parts, one in memory at a time. Then remove them, and earlier tries at the same data and weights."""
        with self._unless_overtaken(), atomic(self.out) as partial:
            schema = pq.read_schema(self.parts[0]).with_metadata(self.metadata | notes)
            with pq.ParquetWriter(partial, schema, use_dictionary=False) as writer:
                for part in self.parts:
                    writer.write_table(pq.ParquetFile(part).read())
            self.is_whole()  # another job may have got there meanwhile
        ours = self.deciding(self.record)
        for folder in self.out.parent.glob(f".{glob.escape(self.out.name)}.{'?' * 16}.parts"):
            found = record_in(folder / self._part(0).name)
            same = found and all(self.deciding(found)[key] == ours[key] for key in ("data", "weights"))
            if same or folder == self.folder:
                shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def _unless_overtaken(self) -> Iterator[None]:
        """A job that finishes first removes this one's parts."""
        try:
            yield
        except FileNotFoundError:
            if not self.is_whole():
                raise

    def _part(self, number: int) -> Path:
        return self.folder / f"{number:06d}.parquet"


def record_in(path: Path) -> Record:
    """Empty unless icvit wrote this table."""
    try:
        return dict(json.loads((pq.read_schema(path).metadata or {}).get(RECORD_KEY, b"{}")))
    except (pa.ArrowException, OSError, ValueError):
        return {}
