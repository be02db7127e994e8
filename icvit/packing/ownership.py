"""Which files in a shard folder icvit can show that it wrote. It replaces and deletes no others."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from icvit.data.shards import MANIFEST, SHARD_NAME, Manifest
from icvit.errors import UserError
from icvit.files import write_text
from icvit.packing.writer import shard_files

STAGING = ".packing"
SKIPPED = "skipped.csv"
JOURNAL = f"{STAGING}/journal.json"
RECORDS = "index/_record-" + "[0-9a-f]" * 16 + ".json"
OWN_NAME = re.compile(rf"{SHARD_NAME}\.tar|index/({SHARD_NAME}\.parquet|_record-\w{{16}}\.json)|{SKIPPED}")
FIRST_MEMBER = re.compile(rb"\d{9}\.c000(-\d{3})?\.npy\.zst")
UNREADABLE = (OSError, ValueError, KeyError, TypeError, UserError)


def own_files(out: Path) -> set[Path]:
    """Those that the manifest or a packing record lists, and those that an interrupted packing was about to move in."""
    own, shards = set(), set()
    with suppress(*UNREADABLE):
        own |= {out / name for name in json.loads((out / JOURNAL).read_bytes()) if OWN_NAME.fullmatch(name)}
    for path in out.glob(RECORDS):
        own.add(path)
        with suppress(*UNREADABLE):
            record = json.loads(path.read_bytes())
            own |= {out / SKIPPED} if record["skipped"] else set()
            shards |= {receipt["shard"]["name"] for receipt in record["receipts"] if receipt["shard"]}
    try:
        shards |= {shard.name for shard in Manifest.load(str(out / MANIFEST)).shards}
        own.add(out / MANIFEST)
    except UNREADABLE:
        own |= {out / MANIFEST} if shards and _is_damaged_manifest(out / MANIFEST) else set()
    for name in filter(re.compile(SHARD_NAME).fullmatch, shards):
        tar, index = shard_files(out, name)
        own |= {tar, index} if _is_shard(tar) else {index}
    return {path for path in own if path.is_file()}


def announce(out: Path, paths: Iterable[Path]) -> None:
    """Before files are moved in or out, so that they are still known if that is cut off."""
    write_text(out / JOURNAL, json.dumps(sorted(path.relative_to(out).as_posix() for path in paths)))


def _is_damaged_manifest(path: Path) -> bool:
    """As against another program's manifest.json."""
    try:
        return "shards" in json.loads(path.read_bytes())
    except UNREADABLE:
        return True


def _is_shard(tar: Path) -> bool:
    """Whole or cut short, but not another file that has taken its name."""
    with suppress(OSError), tar.open("rb") as file:
        return bool(FIRST_MEMBER.search(file.read(2048))) or tar.stat().st_size == 0
    return False
