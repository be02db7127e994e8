"""A Parquet table written part by part, so that an interrupted job keeps the parts that it finished."""

import glob
import hashlib
import itertools
import json
import shutil
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from icvit.files import atomic

RECORD_KEY = b"icvit"


class PartedTable:
    def __init__(self, out: Path, record: dict[str, Any]) -> None:
        """The `record` holds all that decides the rows. It names the parts' folder, so that two jobs never mix."""
        self.out, self.record = out, json.dumps(record).encode()
        self.folder = out.with_name(f".{out.name}.{hashlib.sha256(self.record).hexdigest()[:16]}.parts")

    def is_whole(self) -> bool:
        return record_in(self.out) == self.record

    def rows_done(self) -> int:
        return sum(pq.read_metadata(part).num_rows for part in self._parts())

    def add(self, table: pa.Table) -> None:
        with atomic(self._part(len(self._parts()))) as partial:
            pq.write_table(table, partial, use_dictionary=False, compression="none", write_statistics=False)

    def finish(self) -> None:
        """Join the parts, one in memory at a time. Then remove them, and any left by other settings."""
        parts = self._parts()
        schema = pq.read_schema(parts[0]).with_metadata({RECORD_KEY: self.record})
        with atomic(self.out) as partial, pq.ParquetWriter(partial, schema, use_dictionary=False) as writer:
            for part in parts:
                writer.write_table(pq.ParquetFile(part).read())
        for folder in self.out.parent.glob(f".{glob.escape(self.out.name)}.{'?' * 16}.parts"):
            shutil.rmtree(folder)

    def _parts(self) -> list[Path]:
        return list(itertools.takewhile(Path.exists, map(self._part, itertools.count())))

    def _part(self, number: int) -> Path:
        return self.folder / f"{number:06d}.parquet"


def record_in(path: Path) -> bytes | None:
    """None unless icvit wrote this table."""
    try:
        return (pq.read_schema(path).metadata or {}).get(RECORD_KEY)
    except (pa.ArrowException, OSError):
        return None
