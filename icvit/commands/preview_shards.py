"""`icvit shards --dry-run`: how images would be packed, from the whole listing and as many files as seconds allow."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from rich.console import Console
from rich.filesize import decimal

from icvit.commands.inspect_shards import MOST_LISTED, class_table, count_classes
from icvit.console import hushed
from icvit.data.shards import MANIFEST, Source
from icvit.errors import UserError
from icvit.files import require_writable
from icvit.packing import plan as planning
from icvit.packing.entries import Entry
from icvit.packing.options import SPLITS, Options
from icvit.packing.pack import check_labels, check_listed_once, examine, still_to_pack
from icvit.packing.plan import Plan, plan_samples
from icvit.packing.record import Record
from icvit.packing.splits import Splits
from icvit.packing.survey import Survey, keep_each_image_once
from icvit.packing.writer import rehearse

FIRST_IMAGES, GROWTH = 8, 4  # headers are read in rounds, of ever more images
SECONDS = 2  # for a round, and for the samples that are compressed to judge the size
MOST_COMPRESSED = 64

Expand = Callable[[list[Entry]], list[Entry]]


def preview(
    entries: list[Entry],
    out: Path | None,
    options: Options,
    expand: Expand | None = None,
    *,
    append: bool,
    overwrite: bool,
    by_wells: bool,
    classes: bool,
) -> dict[str, Any]:
    """`expand` makes objects of fields, which takes their pixels and so is done for a few."""
    check_listed_once(entries)
    record, packed = Record(options), None
    if out and (out / MANIFEST).exists() and not (expand or overwrite):
        record, entries, _ = still_to_pack(entries, out, options, append, overwrite)
        if not entries:
            return {"out": str(out), "images": 0}
        packed = Source(str(out)).identified_table()
    elif out:  # it checks the folder and the options, and asks no image for its stamp
        record, *_ = still_to_pack([], out, options, append=True, overwrite=overwrite)
    if out:
        require_writable(out)
    check_labels(entries, packed, classes or options.target == "label")
    images = defaultdict(list)
    for entry in entries:
        images[entry.origins].append(entry)
    chosen, found, plan, record = _examine_some(list(images.values()), record, expand, classes)
    rows = Splits(entries, found.files, packed, options, by_wells).assign()
    table = pa.table({name: pa.array([getattr(row, name) for row in rows], pa.string()) for name in ("label", "split")})
    splits = {row["values"]: row["counts"] for row in table["split"].value_counts().to_pylist()}
    faults = {entry.id: entry.fault for entry in entries if entry.fault}
    return {
        "out": out and str(out),
        "images": len(images),
        "examined": len(chosen),
        "splits": {split: splits[split] for split in SPLITS if split in splits},
        "classes": count_classes(table),
        "target": options.target and {"kind": record.target_kind, "column": options.target},
        **_estimates(plan, record, len(entries) / sum(map(len, chosen))),
        "problems": list(dict.fromkeys((faults | plan.problems).values())),
    }


def _examine_some(
    images: Sequence[list[Entry]], record: Record, expand: Expand | None, classes: bool
) -> tuple[list[list[Entry]], Survey, Plan, Record]:
    """A seeded draw, so that what it finds holds for the rest."""
    order, count = np.random.default_rng(0).permutation(len(images)), FIRST_IMAGES
    while True:
        started, trial = time.monotonic(), replace(record)
        chosen = [images[number] for number in np.sort(order[:count])]
        some = [entry for image in chosen for entry in image]
        with hushed():
            some, found = examine(expand(some) if expand else some, trial, classes, workers=0, by_content=False)
        keep_each_image_once(found, [image[0].origins for image in images])  # its first file may not be drawn
        plan = plan_samples(some, found, trial.layout, trial.options, trial.rows)
        slow = (time.monotonic() - started) * GROWTH > SECONDS
        if count >= len(images) or (slow and (plan.samples or plan.problems)):
            return chosen, found, plan, trial
        count *= GROWTH


def _estimates(plan: Plan, record: Record, scale: float) -> dict[str, Any]:
    """Adds to `plan` what is wrong with the pixels that it reads."""
    if record.shards and not plan.samples:  # such as the images that it skipped before, and tries again
        return {"samples": 0, "estimated": scale > 1, "shards": 1, "left_out": _left_out(plan, scale)}
    if not (plan.samples and record.layout):
        raise UserError(next(iter(plan.problems.values()), "No sample is left to pack. Check --crop and the centres."))
    encoding, stored, pixels, deadline = record.encoding(plan.samples), [], 0, time.monotonic() + SECONDS
    areas = np.array([sample.window.height * sample.window.width for sample in plan.samples])
    for number in np.random.default_rng(0).permutation(len(areas))[:MOST_COMPRESSED]:
        size, problems = rehearse(plan.samples[number], encoding)
        plan.problems |= problems
        if not problems:
            stored.append(size)
            pixels += areas[number]
        if time.monotonic() > deadline:
            break
    kept = np.count_nonzero(stored) / len(stored) if stored else 1
    plan.left_out["empty tiles"] = round((1 - kept) * len(areas))
    raw = scale * areas.sum() * len(record.layout.names) * np.dtype(record.layout.dtype).itemsize
    first = plan.samples[0]
    return {
        "samples": round(scale * kept * len(areas)),
        "estimated": scale > 1 or (bool(record.options.tile) and len(stored) < len(areas)),
        "height": [extreme(sample.window.height for sample in plan.samples) for extreme in (min, max)],
        "width": [extreme(sample.window.width for sample in plan.samples) for extreme in (min, max)],
        "dtype": record.layout.dtype,
        "channels": record.layout.names,
        "example": {"id": first.id, "files": [str(origin) for origin in first.entry.origins]},
        "bytes": round(scale * areas.sum() * sum(stored) / max(pixels, 1)),
        "shards": int(np.ceil(max(raw / planning.SHARD_BYTES, scale * len(areas) / planning.SHARD_SAMPLES))),
        "left_out": _left_out(plan, scale),
    }


def _left_out(plan: Plan, scale: float) -> dict[str, int]:
    return {reason: round(scale * count) for reason, count in (+plan.left_out).items()}


def print_preview(report: dict[str, Any], console: Console) -> None:
    """Show what `shards` returned for a dry run."""
    for source in report["sources"]:
        if not source["images"]:
            console.print(f"{source['out']} is up to date.", soft_wrap=True)
            continue
        if "example" not in source:
            console.print(f"{source['out']} would gain no sample.", *_omissions(source), sep="\n", soft_wrap=True)
            continue
        about = "about " * source["estimated"]
        size = " x ".join(" to ".join(map(str, dict.fromkeys(source[side]))) for side in ("height", "width"))
        lines = [
            f"{source['images']:,} images would become {about}{source['samples']:,} samples of {size} px, "
            f"{source['dtype']}, in about {decimal(source['bytes'])}" + f" in {source['out']}" * bool(source["out"]),
            f"{len(source['channels'])} channels: {', '.join(source['channels'])}",
            f"For example, {source['example']['id']} is read from",
            *(f"  {file}" for file in source["example"]["files"][:MOST_LISTED]),
        ]
        if target := source["target"]:
            lines.append(f"The target is the {target['kind']} `{target['column']}`.")
        console.print(*lines, "", sep="\n", soft_wrap=True)
        console.print(class_table(source, "(all as listed)"), "")
        console.print(*_omissions(source), sep="\n", soft_wrap=True)


def _omissions(source: dict[str, Any]) -> list[str]:
    about = "about " * source["estimated"]
    lines = [f"Left out: {about}{count:,} {reason}." for reason, count in source["left_out"].items()]
    if problems := source["problems"]:
        lines.append(f"{len(problems):,} cannot be packed. Correct them, or pass --skip-bad to pack the rest:")
        lines += [f"  {problem}" for problem in problems[:MOST_LISTED]]
    which = "all" if source["examined"] == source["images"] else f"{source['examined']:,} of the"
    return [*lines, f"This is from the headers of {which} images and the pixels of a few. Packing checks every one."]
