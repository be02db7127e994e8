"""A listing becomes a shard folder. The folder changes only at the end, and counts as a set once it has a manifest."""

import csv
import io
import json
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

from icvit.console import progress, say
from icvit.data.packing.entries import Entry, digest
from icvit.data.packing.options import Options
from icvit.data.packing.parallel import in_parallel
from icvit.data.packing.plan import Plan, plan_samples, plan_shards
from icvit.data.packing.record import Record, record_path
from icvit.data.packing.splits import assign_splits
from icvit.data.packing.survey import common_layout, survey
from icvit.data.packing.writer import Receipt, Task, earlier_receipt, shard_files, write_shard
from icvit.data.shards import MANIFEST, SHARD_NAME, Source
from icvit.errors import UserError, require
from icvit.files import write_text

STAGING = ".packing"
SKIPPED = "skipped.csv"
OWN_FILE = re.compile(rf"{SHARD_NAME}\.tar|index/({SHARD_NAME}\.parquet|_record-\w{{16}}\.json)")
PROBLEMS_SHOWN = 20


def pack(
    entries: Sequence[Entry],
    out: Path,
    name: str,
    options: Options,
    *,
    append: bool = False,
    overwrite: bool = False,
    skip_bad: bool = False,
    workers: int | None = None,
) -> Source:
    """Pack `entries` into `out`, or finish doing so. The caller keeps other processes out of `out`."""
    stamps = _stamps(entries)
    record = Record(options) if overwrite else _existing_record(out, options)
    new = _not_yet_packed(entries, stamps, record, out, append)
    if not new:
        if Source(str(out)).name != name:
            _write_manifest(out, name, record)
        say(f"{out} is up to date.")
        return Source(str(out))
    new = assign_splits(new, options, _packed_groups(out) if record.shards else {})
    plan = _plan(new, record, workers)
    staging = out.absolute() / STAGING  # workers are reused, and keep the working folder that they started in
    receipts = _write_shards(_tasks(plan, record, staging, stamps), workers)
    for receipt in receipts:
        plan.problems |= receipt.problems
        plan.left_out["empty tiles"] += receipt.empty_tiles
    if plan.problems and not (skip_bad and (record.shards or any(receipt.shard for receipt in receipts))):
        raise UserError(
            _report(plan.problems, out / STAGING / "problems.csv", any(receipt.shard for receipt in receipts))
        )
    for reason, count in (+plan.left_out).items():
        say(f"Left out {count:,} {reason}.")
    record.stamps |= stamps
    record.skipped = {id: reason for id, reason in record.skipped.items() if id not in stamps} | plan.problems
    record.receipts += receipts
    record.rows += len(plan.samples)
    require(record.shards, f"No sample is left to pack into {out}. Check --tile, --crop and --nodata.")
    _publish(out, name, record, receipts)
    return Source(str(out))


def _stamps(entries: Sequence[Entry]) -> dict[str, str]:
    stamps = {}
    for entry in entries:
        require(entry.id not in stamps, f"{entry.id} is listed twice. Keep one row, and join several labels with ';'.")
        stamps[entry.id] = entry.stamp()
    return stamps


def _existing_record(out: Path, options: Options) -> Record:
    if not (out / MANIFEST).exists():
        require(
            (out / STAGING).exists() or not (_own_files(out) or (out / SKIPPED).exists()),
            f"{out} holds shards but no {MANIFEST}. Pass --overwrite to replace them, or choose another --out.",
        )
        return Record(options)
    record = Record.load(out)
    differing = [
        f"--{key}" for key, value in vars(options).items() if repr(value) != repr(getattr(record.options, key))
    ]
    require(
        not differing,
        f"{out} was packed with another {' and '.join(differing)}. Pass --overwrite, or choose another --out.",
    )
    return record


def _not_yet_packed(
    entries: Sequence[Entry], stamps: dict[str, str], record: Record, out: Path, append: bool
) -> list[Entry]:
    """Images that were skipped get another try."""
    packed = {id: stamp for id, stamp in record.stamps.items() if id not in record.skipped}
    changed = [id for id, stamp in stamps.items() if packed.get(id, stamp) != stamp]
    changed += [] if append else [id for id in packed if id not in stamps]
    if changed:
        raise UserError(
            f"{out} was packed from other files: {len(changed):,} of its images have changed or are no longer listed, "
            f"such as {changed[0]}. Pass --overwrite to pack it anew, or choose another --out (--append adds "
            "images under new names)."
        )
    added = len(stamps.keys() - record.stamps.keys())
    require(
        append or not (added and record.shards),
        f"{out} holds a set that lacks {added:,} of these images. Pass --append to add them, or --overwrite.",
    )
    return [entry for entry in entries if entry.id not in packed]


def _packed_groups(out: Path) -> dict[str, str]:
    table = Source(str(out)).table()
    return dict(zip(table["group"].to_pylist(), table["split"].to_pylist(), strict=True))


def _plan(entries: Sequence[Entry], record: Record, workers: int | None) -> Plan:
    found = survey(entries, record.options, workers)
    record.layout = record.layout or common_layout(entries, found, record.options)
    plan = plan_samples(entries, found, record.layout, record.options, record.rows)
    if plan.problems and plan.samples:
        first = next(iter(plan.problems.values()))
        say(f"{len(plan.problems):,} images cannot be packed; reading on to report all at once. The first: {first}")
    return plan


def _tasks(plan: Plan, record: Record, staging: Path, stamps: dict[str, str]) -> list[Task]:
    if record.layout is None:
        return []
    numbers = Counter({shard.split: int(shard.name[-6:]) + 1 for shard in record.shards})
    tasks = []
    for split, samples in plan_shards(plan.samples, record.layout, record.options.seed):
        content = [(sample.row, stamps[sample.entry.id], sample.suffix) for sample in samples]
        key = digest(record.layout, record.options, content)
        tasks.append(Task(staging, f"{split}-{numbers[split]:06d}", split, samples, record.layout, record.options, key))
        numbers[split] += 1
    return tasks


def _write_shards(tasks: list[Task], workers: int | None) -> list[Receipt]:
    receipts = {task.name: receipt for task in tasks if (receipt := earlier_receipt(task))}
    if receipts:
        say(f"Resuming: {len(receipts)} of {len(tasks)} shards are written already.")
    remaining = [task for task in tasks if task.name not in receipts]
    total, left = (sum(len(task.samples) for task in some) for some in (tasks, remaining))
    with progress("Packing", total, total - left) as advance:
        for task, receipt in zip(remaining, in_parallel(write_shard, remaining, workers), strict=True):
            receipts[task.name] = receipt
            advance(len(task.samples))
    return [receipts[task.name] for task in tasks]


def _report(problems: dict[str, str], listed_in: Path, others_fit: bool) -> str:
    reasons = list(dict.fromkeys(problems.values()))
    if len(reasons) == 1 and not others_fit:
        return reasons[0]
    lines = [f"{len(reasons):,} of the images cannot be packed:", *(f"  {line}" for line in reasons[:PROBLEMS_SHOWN])]
    if len(reasons) > PROBLEMS_SHOWN:
        _write_problems(listed_in, problems)
        lines.append(f"  ... all are listed in {listed_in}")
    return "\n".join([*lines, *["Correct them, or pass --skip-bad to pack the rest."] * others_fit])


def _write_problems(path: Path, problems: dict[str, str]) -> None:
    def as_text(cells: Iterable[str]) -> list[str]:
        """A spreadsheet would run a file name such as `=1+1.tif`."""
        return [f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell for cell in cells]

    table = io.StringIO()
    csv.writer(table, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(
        map(as_text, [("id", "reason"), *problems.items()])
    )
    write_text(path, table.getvalue())


def _publish(out: Path, name: str, record: Record, new: list[Receipt]) -> None:
    if len(new) == len(record.receipts):  # an older set must not pass for whole while its shards are replaced
        (out / MANIFEST).unlink(missing_ok=True)
    (out / "index").mkdir(exist_ok=True)
    for shard in (receipt.shard for receipt in new if receipt.shard):
        for staged, final in zip(shard_files(out / STAGING, shard.name), shard_files(out, shard.name), strict=True):
            staged.replace(final)
    record.save(out)
    (out / SKIPPED).unlink(missing_ok=True)
    if record.skipped:
        _write_problems(out / SKIPPED, record.skipped)
        say(f"Skipped {len(record.skipped):,} that cannot be packed. {out / SKIPPED} lists them.")
    _write_manifest(out, name, record)
    current = {
        record_path(out, record.shards),
        *(path for shard in record.shards for path in shard_files(out, shard.name)),
    }
    for stale in set(_own_files(out)) - current:
        stale.unlink()
    shutil.rmtree(out / STAGING, ignore_errors=True)


def _write_manifest(out: Path, name: str, record: Record) -> None:
    write_text(out / MANIFEST, json.dumps(asdict(record.manifest(name)), indent=1))


def _own_files(out: Path) -> list[Path]:
    paths = [*out.glob("*.tar"), *out.glob("index/*")]
    return [path for path in paths if OWN_FILE.fullmatch(path.relative_to(out).as_posix())]
