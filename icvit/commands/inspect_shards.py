"""`icvit inspect` for a packed set: its channels, splits and integrity."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rich.table import Column, Table

from icvit.console import progress, say, stdout
from icvit.data import groups
from icvit.data.shards import DamagedSampleError, Source
from icvit.errors import require
from icvit.files import address_digest
from icvit.packing.options import SPLITS
from icvit.packing.sources import open_sources

SAMPLED_IMAGES = 256  # for the shares of saturated and missing pixels
SAMPLED_PIXELS = 2**27
SATURATED = 0.01  # a larger share of pixels at a channel's greatest value is worth a warning
MOST_LISTED = 20


def inspect_shards(path: str | Path, *, checksums: bool = False, sheet: str | Path | None = None) -> dict[str, Any]:
    """Describe the sources at `path`. `checksums` reads every sample; `sheet` names a PNG to draw examples in."""
    require(not sheet or Path(sheet).suffix.lower() == ".png", f"--sheet {sheet} is drawn as a PNG. End it in .png.")
    sources = open_sources([str(path)])
    if checksums:
        damage = [message for source in sources for message in _damage(source)]
        require(not damage, "\n  ".join([f"{len(damage):,} samples are damaged:", *damage[:MOST_LISTED]]))
    report = {"sources": [_describe(source) | {"checksums_verified": checksums} for source in sources]}
    if sheet:
        from icvit.reporting.contact_sheet import check_replaceable, draw_contact_sheet  # it needs torch

        file, subject = Path(sheet).expanduser(), address_digest(path)
        check_replaceable(file, subject)
        draw_contact_sheet(sources, file, subject)
        say(f"Drew {sheet}")
    return report


def _damage(source: Source) -> list[str]:
    messages = []
    with progress(f"Checking {source.name}", source.count()) as advance:
        for number, shard in enumerate(source.manifest.shards):
            for slot in range(shard.samples):
                try:
                    source.read(number, slot, source.channel_indices(None))
                    if source.has_label_rasters:
                        source.read_target(number, slot)
                except DamagedSampleError as error:
                    messages.append(str(error))
                advance()
    return messages


def _describe(source: Source) -> dict[str, Any]:
    manifest, table = source.manifest, source.identified_table()
    shares = _pixel_shares(source, table)
    description = {
        "name": source.name,
        "path": source.address,
        "samples": source.count(),
        "dtype": manifest.dtype,
        "height": list(manifest.height),
        "width": list(manifest.width),
        "pixel_sizes": _counted(table, {"pixel_size_y": "y", "pixel_size_x": "x", "pixel_unit": "unit"}),
        "crs": _counted(table, {"crs": "name"}),
        "shards": len(manifest.shards),
        "bytes": sum(shard.bytes for shard in manifest.shards),
        "splits": {split: source.count(split) for split in SPLITS if source.count(split)},
        "classes": count_classes(table),
        "unlabelled": table["label"].null_count,
        "target": _target(source, table),
        "channels": [asdict(channel) | share for channel, share in zip(manifest.channels, shares, strict=True)],
        "duplicates": _duplicates_across_splits(table),
    }
    return description | {"warnings": _warnings(description)}


def _counted(table: pa.Table, columns: dict[str, str]) -> list[dict[str, Any]]:
    """The commonest values that the files state, under new names and with their numbers of samples."""
    present = [name for name in columns if name in table.column_names]
    if not present:
        return []
    counts = table.select(present).group_by(present, use_threads=False).aggregate([([], "count_all")])
    counts = counts.filter(counts[present[0]].is_valid()).sort_by([("count_all", "descending")])[:MOST_LISTED]
    return [
        {new: row.get(old) for old, new in (columns | {"count_all": "samples"}).items()} for row in counts.to_pylist()
    ]


def _target(source: Source, table: pa.Table) -> dict[str, Any] | None:
    """`missing` counts the samples without a number or a labelled pixel. Statistics are those of train."""
    if (target := source.manifest.target) is None:
        return None
    if target.kind == "raster":
        return asdict(target) | {"missing": len(table.filter(pc.equal(table["labelled_pixels"], 0)))}
    train = table.filter(pc.equal(table["split"], "train"))["target"]
    numbers = {"mean": pc.mean(train).as_py(), "std": pc.stddev(train).as_py(), **pc.min_max(train).as_py()}
    return {"kind": target.kind, "column": target.column, **numbers, "missing": table["target"].null_count}


def count_classes(table: pa.Table) -> dict[str, dict[str, int]]:
    """Samples by class and split. One with several labels counts for each."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for row in table.group_by(["label", "split"]).aggregate([([], "count_all")]).to_pylist():
        for label in row["label"].split(";") if row["label"] else ():
            counts[label.strip()][row["split"]] += row["count_all"]
    return {
        label: {split: counts[label][split] for split in SPLITS if counts[label][split]} for label in sorted(counts)
    }


def _pixel_shares(source: Source, table: pa.Table) -> list[dict[str, float]]:
    """For each channel, the share of valid pixels at its greatest value and of pixels that are missing."""
    manifest = source.manifest
    affordable = SAMPLED_PIXELS // (manifest.height[1] * manifest.width[1] * len(manifest.channels))
    chosen = np.random.default_rng(0).permutation(len(table))[: min(SAMPLED_IMAGES, max(affordable, 1))]
    greatest = np.array([channel.max for channel in manifest.channels], np.float32)[:, None, None]
    saturated, missing, pixels = np.zeros(len(greatest)), np.zeros(len(greatest)), 0
    for row in table.take(chosen).to_pylist():
        image = source.read_valid(row["shard"], row["slot"], source.channel_indices(None))  # (C, H, W)
        saturated += (image == greatest).sum(axis=(1, 2))
        missing += np.isnan(image).sum(axis=(1, 2))
        pixels += image[0].size
    return [
        {"saturated": float(at_greatest / max(pixels - absent, 1)), "missing": float(absent / pixels)}
        for at_greatest, absent in zip(saturated, missing, strict=True)
    ]


def _duplicates_across_splits(table: pa.Table) -> list[list[dict[str, str]]]:
    """Sets of samples with the same pixels that lie in more than one split."""
    link, same = groups.same_pixels(table), defaultdict(list)
    crossing = groups.crossings(link, groups.numbered(table["split"])[0])
    concerned = np.isin(link.keys, link.keys[np.isin(link.rows, crossing)])
    for key, row in zip(link.keys[concerned], table.take(link.rows[concerned]).to_pylist(), strict=True):
        same[key].append({"id": row["id"], "split": row["split"]})
    return [sorted(copies, key=lambda copy: SPLITS.index(copy["split"])) for copies in same.values()]


def _warnings(source: dict[str, Any]) -> list[str]:
    warnings = []
    for channel in source["channels"]:
        if channel["min"] == channel["max"]:
            warnings.append(f"Channel {channel['name']} is constant or empty. Leave it out with --channels.")
        elif channel["saturated"] > SATURATED:
            warnings.append(
                f"Channel {channel['name']} is saturated: {channel['saturated']:.1%} of its pixels are at "
                f"{channel['max']:g}. If that value marks missing pixels, pack with --nodata."
            )
    if duplicates := source["duplicates"]:
        example = " = ".join(f"{copy['id']} ({copy['split']})" for copy in (duplicates[0][0], duplicates[0][-1]))
        warnings.append(f"{len(duplicates):,} images are in more than one split, which inflates scores: {example}")
    if untrained := [label for label, counts in source["classes"].items() if "train" not in counts]:
        warnings.append(f"{len(untrained):,} classes have no train samples: {', '.join(untrained[:MOST_LISTED])}")
    if source["classes"] and source["unlabelled"]:
        warnings.append(f"{source['unlabelled']:,} samples have no label.")
    if target := source["target"]:
        counts = zip(target.get("values", ()), target.get("pixels", ()), strict=True)
        if untrained := [str(value) for value, pixels in counts if not pixels]:
            warnings.append(f"{len(untrained):,} classes have no train pixels: {', '.join(untrained[:MOST_LISTED])}")
        if target["missing"]:
            warnings.append(f"{target['missing']:,} samples have no target.")
    return warnings


def print_shards(report: dict[str, Any]) -> None:
    """Show what `inspect_shards` returned."""
    for source in report["sources"]:
        megabytes = source["bytes"] / 1e6
        size = " x ".join(" to ".join(map(str, dict.fromkeys(source[side]))) for side in ("height", "width"))
        stdout.print(
            f"{source['name']}: {source['samples']:,} samples, {size} px, {source['dtype']}, {megabytes:,.1f} MB"
        )
        stdout.print(*_placement_lines(source), "", sep="\n", soft_wrap=True)
        stdout.print(_channel_table(source), "", class_table(source, "(all samples)"), "")
        if source["target"]:
            stdout.print(_target_table(source["target"]), "")
        for warning in source["warnings"]:
            stdout.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
        if not source["warnings"]:
            stdout.print("No constant or saturated channel, and no duplicate across splits.")
        stdout.print("Every checksum matches.\n" if source["checksums_verified"] else "")


def _placement_lines(source: dict[str, Any]) -> Iterator[str]:
    sizes: Counter[str] = Counter()
    for size in source["pixel_sizes"]:
        sizes[f"{size['y']:.4g} x {size['x']:.4g} {size['unit'] or ''}".strip()] += size["samples"]
    systems = {textwrap.shorten(crs["name"].replace(",", ", "), 60): crs["samples"] for crs in source["crs"]}
    for title, counts in (("Pixel size", sizes), ("CRS", systems)):
        named = [name + f" ({count:,} samples)" * (count < source["samples"]) for name, count in counts.items()]
        if named:
            yield f"{title}: {', '.join(named)}"


def _channel_table(source: dict[str, Any]) -> Table:
    numbers, shares = ("mean", "std", "min", "max"), ("saturated", "missing")
    table = _table("channel", *numbers, *shares)
    for channel in source["channels"]:
        table.add_row(
            channel["name"], *(f"{channel[key]:.5g}" for key in numbers), *(f"{channel[key]:.1%}" for key in shares)
        )
    return table


def class_table(source: dict[str, Any], total: str) -> Table:
    table = _table("class", *source["splits"])
    rows = list(source["classes"].items())
    for label, counts in [*rows[:MOST_LISTED], (total, source["splits"])]:
        table.add_row(label, *(f"{counts.get(split, 0):,}" for split in source["splits"]))
    if len(rows) > MOST_LISTED:
        table.caption = f"{MOST_LISTED} of {len(rows):,} classes"
    return table


def _target_table(target: dict[str, Any]) -> Table:
    if target["kind"] == "number":
        table = _table("target", *(numbers := ("mean", "std", "min", "max")))
        table.add_row(target["column"], *("" if target[key] is None else f"{target[key]:.5g}" for key in numbers))
        return table
    table = _table(f"class in {target['column']}", "train pixels", "share")
    for value, pixels in list(zip(target["values"], target["pixels"], strict=True))[:MOST_LISTED]:
        table.add_row(str(value), f"{pixels:,}", f"{pixels / max(sum(target['pixels']), 1):.1%}")
    if len(target["values"]) > MOST_LISTED:
        table.caption = f"--json lists all {len(target['values']):,} classes"
    return table


def _table(name: str, *numbers: str) -> Table:
    return Table(Column(name, overflow="fold"), *(Column(title, justify="right") for title in numbers), box=None)
