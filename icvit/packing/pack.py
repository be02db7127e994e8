"""A listing becomes a shard folder. The folder changes only at the end, and counts as a set once it has a manifest."""

import itertools
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from icvit.console import progress, say
from icvit.data.digests import image_digests
from icvit.data.shards import (
    IDENTITY_SCHEMA,
    MANIFEST,
    PLACEMENT_SCHEMA,
    Source,
    TargetKind,
    concatenated,
    stored_digests,
)
from icvit.errors import UserError, require
from icvit.files import write_csv, write_text
from icvit.packing.entries import Entry, digest
from icvit.packing.label_rasters import check_class_count, check_not_instances, with_raster_faults
from icvit.packing.listings.spellings import check_one_spelling
from icvit.packing.listings.target_column import why_not_classes
from icvit.packing.options import SPLITS, Options
from icvit.packing.ownership import SKIPPED, STAGING, announce, own_files
from icvit.packing.parallel import in_parallel, on_the_cluster
from icvit.packing.plan import Plan, plan_samples, plan_shards
from icvit.packing.record import Record, record_path
from icvit.packing.splits import Splits
from icvit.packing.survey import Survey, common_layout, survey
from icvit.packing.writer import Receipt, ShardPlan, earlier_receipt, shard_files, write_shard

PROBLEMS_SHOWN = 20
STAMPS_PER_TASK = 2048
WRITTEN = pa.schema({"row": pa.int64(), "id": pa.string(), "split": pa.string(), "pixels": pa.uint64()})


def pack(
    entries: Sequence[Entry],
    out: Path,
    name: str,
    options: Options,
    *,
    append: bool = False,
    overwrite: bool = False,
    skip_bad: bool = False,
    by_wells: bool = True,
    published: bool = False,
    classes: bool = False,
    as_released: bool = False,
    workers: int | None = None,
) -> Source:
    """Pack `entries` into `out`, or finish doing so. The caller keeps other processes out of `out`.

    `by_wells` keeps the wells that the entries name in one split. A `published` split is packed as it is.
    With `classes`, labels are taken as classes whatever they look like. `as_released` stores planes as the first
    release did, in a member each and with its compression, which gives them its fingerprint.
    """
    own = own_files(out)
    check_listed_once(entries)
    record, new, stamps = still_to_pack(entries, out, options, append, overwrite)
    if not new:
        if Source(str(out)).name != name:
            _write_manifest(out, name, record)
        say(f"{out} is up to date.")
        return Source(str(out))
    packed = Source(str(out)).identified_table(thorough=True) if record.shards else None
    check_labels(new, packed, classes)
    new, found = examine(new, record, classes, workers)
    stage = _Stage(out, own, record, found, stamps, workers, as_released)
    plan, receipts = stage.write_apart(Splits(new, found.files, packed, options, by_wells), skip_bad, published)
    if plan.problems and not (skip_bad and (record.shards or any(receipt.shard for receipt in receipts))):
        raise UserError(
            _report(plan.problems, out / STAGING / "problems.csv", any(receipt.shard for receipt in receipts))
        )
    for reason, count in (+plan.left_out).items():
        say(f"Left out {count:,} {reason}.")
    record.stamps |= stamps
    record.by_wells &= by_wells and not published
    record.skipped = {id: reason for id, reason in record.skipped.items() if id not in stamps} | plan.problems
    record.receipts += receipts
    record.rows = plan.samples[-1].row + 1 if plan.samples else record.rows
    require(record.shards, f"No sample is left to pack into {out}. Check --tile, --crop and --nodata.")
    if (target := record.target()) and target.kind == "raster":
        check_class_count(target.values, options)
    _publish(out, name, record, receipts, own)
    return Source(str(out))


def still_to_pack(
    entries: Sequence[Entry], out: Path, options: Options, append: bool, overwrite: bool
) -> tuple[Record, list[Entry], dict[str, str]]:
    """The record to add to, the entries that `out` lacks, and the stamps of all."""
    stamps, own = _stamps(entries), own_files(out)
    _require_free(out / MANIFEST, own)
    record = Record(options) if overwrite else _existing_record(out, options, own)
    return record, _not_yet_packed(entries, stamps, record, out, append), stamps


def check_listed_once(entries: Sequence[Entry]) -> None:
    seen = set()
    for entry in entries:
        require(entry.id not in seen, f"{entry.id} is listed twice. Keep one row, and join several labels with ';'.")
        seen.add(entry.id)


def check_labels(entries: Sequence[Entry], packed: pa.Table | None, classes: bool) -> None:
    if not (classes or packed) and (doubt := why_not_classes(entry.label for entry in entries)):
        raise UserError(doubt)
    check_one_spelling((entry.label for entry in entries), packed["label"].unique().to_pylist() if packed else ())


def examine(
    entries: list[Entry], record: Record, classes: bool, workers: int | None, by_content: bool = True
) -> tuple[list[Entry], Survey]:
    """Read the headers, and settle in `record` what the set holds. The entries come back with their rasters' faults.

    `by_content` lets the crops of two copies of a file be known as such, which takes reading all of it.
    """
    options = record.options
    found = survey(entries, options if by_content else replace(options, crop=None, objects=None, blank=None), workers)
    record.layout = record.layout or common_layout(entries, found, options)
    record.target_kind = _target_kind(entries, record)
    if record.target_kind == "raster":
        entries = with_raster_faults(entries, found, options, workers)
        if not (classes or options.binary):
            check_not_instances(entries, options)
    return entries, found


@dataclass
class _Stage:
    """Writes new shards into the staging folder."""

    out: Path
    own: set[Path]
    record: Record
    found: Survey
    stamps: dict[str, str]
    workers: int | None
    as_released: bool

    @property
    def folder(self) -> Path:
        return self.out.absolute() / STAGING  # workers are reused, and keep the working folder that they started in

    def write_apart(self, splits: Splits, skip_bad: bool, published: bool) -> tuple[Plan, list[Receipt]]:
        """With no image in two splits. Copies show only once pixels are read, which may take a second round."""
        entries = splits.assign()
        plan, receipts = self._write(entries, {})
        if published:
            return plan, receipts
        written, drawn = self._written(entries, plan, receipts), splits.options.split
        unwanted = splits.repeats(written) | ({} if drawn else splits.copies(written))
        plan.problems |= unwanted
        if plan.problems and not skip_bad:
            return plan, receipts
        dealt = splits.assign(written) if drawn else entries
        if dealt != entries:
            say("Some images are equal. Packing again, to keep those in one split.")
        return self._write(dealt, unwanted) if unwanted or dealt != entries else (plan, receipts)

    def _write(self, entries: Sequence[Entry], without: dict[str, str]) -> tuple[Plan, list[Receipt]]:
        plan = plan_samples(entries, self.found, self.record.layout, self.record.options, self.record.rows)
        if plan.problems and plan.samples:
            first = next(iter(plan.problems.values()))
            say(f"{len(plan.problems):,} images cannot be packed; reading on to report all at once. The first: {first}")
        if without:
            plan.samples = [sample for sample in plan.samples if sample.id not in without]
            plan.problems |= without
        receipts = _write_shards(self._tasks(plan), self.workers)
        for receipt in receipts:
            plan.problems |= receipt.problems
            plan.left_out["empty tiles"] += receipt.empty_tiles
        return plan, receipts

    def _tasks(self, plan: Plan) -> list[ShardPlan]:
        if self.record.layout is None:
            return []
        encoding = self.record.encoding(plan.samples, self.as_released)
        names, tasks = {split: self._free_names(split) for split in SPLITS}, []
        for split, samples in plan_shards(plan.samples, encoding.layout, encoding.options.seed):
            content = [(sample.row, self.stamps[sample.entry.id], sample.suffix) for sample in samples]
            key = digest(encoding, content, IDENTITY_SCHEMA.names, PLACEMENT_SCHEMA.names)
            tasks.append(ShardPlan(self.folder, next(names[split]), split, samples, encoding, key))
        return tasks

    def _free_names(self, split: str) -> Iterator[str]:
        """After those of the set's shards, and passing over those that someone else's files have."""
        used = [int(shard.name[-6:]) for shard in self.record.shards if shard.split == split]
        for number in itertools.count(max(used, default=-1) + 1):
            name = f"{split}-{number:06d}"
            if all(path in self.own or not path.exists() for path in shard_files(self.out, name)):
                yield name

    def _written(self, entries: Sequence[Entry], plan: Plan, receipts: Sequence[Receipt]) -> pa.Table:
        """The samples in the order of the listing, each with its `pixels` and the number of its `entry`."""
        parts = [WRITTEN.empty_table()]
        for shard in (receipt.shard for receipt in receipts if receipt.shard):
            index = pq.ParquetFile(shard_files(self.folder, shard.name)[1]).read(["row", "id", "split", "digests"])
            parts.append(index.append_column("pixels", [image_digests(stored_digests(index))]).select(WRITTEN.names))
        written = concatenated(parts).sort_by("row")
        numbers = {entry.id: number for number, entry in enumerate(entries)}
        owners = np.array([numbers[sample.entry.id] for sample in plan.samples], np.int64)
        return written.append_column("entry", [owners[written["row"].to_numpy() - self.record.rows]])


def _stamps(entries: Sequence[Entry]) -> dict[str, str]:
    tasks = [entries[start : start + STAMPS_PER_TASK] for start in range(0, len(entries), STAMPS_PER_TASK)]
    stamps = itertools.chain.from_iterable(on_the_cluster(_stamp_each, tasks))
    return dict(zip((entry.id for entry in entries), stamps, strict=True))


def _stamp_each(entries: Sequence[Entry]) -> list[str]:
    return [entry.stamp() for entry in entries]


def _target_kind(entries: Sequence[Entry], record: Record) -> TargetKind | None:
    given = next((entry for entry in entries if entry.target is not None), None)
    kind: TargetKind | None = record.target_kind if given is None else "raster" if given.raster else "number"
    require(
        record.target_kind in (None, kind),
        f"--target {record.options.target} names {kind}s, and the set has {record.target_kind}s. Choose another --out.",
    )
    return kind


def _require_free(path: Path, own: set[Path]) -> None:
    require(path in own or not path.exists(), f"{path} was not written by icvit. Move it, or choose another --out.")


def _existing_record(out: Path, options: Options, own: set[Path]) -> Record:
    if not (out / MANIFEST).exists():
        require(
            (out / STAGING).exists() or not own,
            f"{out} holds shards but no {MANIFEST}. Pass --overwrite to replace them, or choose another --out.",
        )
        return Record(options)
    record = Record.load(out)
    if (
        record.layout and record.layout.colours is None
    ):  # the first release took numbers as stored, and so must additions
        options, record.options = replace(options, as_stored=True), replace(record.options, as_stored=True)
    differing = [
        f"--{key.replace('_', '-')}"
        for key, value in vars(options).items()
        if repr(value) != repr(getattr(record.options, key))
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


def _write_shards(tasks: list[ShardPlan], workers: int | None) -> list[Receipt]:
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
    write_csv(path, [("id", "reason"), *problems.items()])


def _publish(out: Path, name: str, record: Record, new: list[Receipt], own: set[Path]) -> None:
    current = {record_path(out, record.shards)}
    current |= {path for shard in record.shards for path in shard_files(out, shard.name)}
    if record.skipped:
        _require_free(out / SKIPPED, own)
        current.add(out / SKIPPED)
    announce(out, own | current)
    if len(new) == len(record.receipts):  # an older set must not pass for whole while its shards are replaced
        (out / MANIFEST).unlink(missing_ok=True)
    (out / "index").mkdir(exist_ok=True)
    for shard in (receipt.shard for receipt in new if receipt.shard):
        for staged, final in zip(shard_files(out / STAGING, shard.name), shard_files(out, shard.name), strict=True):
            staged.replace(final)
    record.save(out)
    if record.skipped:
        _write_problems(out / SKIPPED, record.skipped)
        say(f"Skipped {len(record.skipped):,} that cannot be packed. {out / SKIPPED} lists them.")
    _write_manifest(out, name, record)
    for stale in own - current - {out / MANIFEST}:
        stale.unlink()
    shutil.rmtree(out / STAGING, ignore_errors=True)


def _write_manifest(out: Path, name: str, record: Record) -> None:
    write_text(out / MANIFEST, record.manifest(name).to_json())
