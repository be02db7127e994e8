"""Train, val and test, with every group and every image on one side."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from icvit.data.packing.entries import Entry, digest
from icvit.data.packing.options import SPLITS, Options
from icvit.errors import UserError, require

SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named(text: str) -> str | None:
    return SPELLINGS.get(text.lower())


def assign_splits(entries: Sequence[Entry], options: Options, packed: dict[str, str]) -> list[Entry]:
    """Give every entry a group and a split. `packed` has the split of each group that the set holds already."""
    groups = [entry.group or entry.image for entry in entries]
    if options.split:
        require(
            not any(entry.split for entry in entries),
            "The images have their splits already, and --split would draw others. Leave it out.",
        )
        drawn = _draw(Counter(groups), options, packed)
        splits = [drawn[group] for group in groups]
    else:
        splits = [entry.split or "train" for entry in entries]
    assigned = [
        replace(entry, group=group, split=split) for entry, group, split in zip(entries, groups, splits, strict=True)
    ]
    _check_no_leak(assigned, packed)
    return assigned


def _draw(sizes: Counter[str], options: Options, packed: dict[str, str]) -> dict[str, str]:
    """In a seeded order, each new group goes to the split that is furthest from its share."""
    shares = {split: share for split, share in zip(SPLITS, options.split, strict=True) if share}
    require(
        packed or len(sizes) >= len(shares),
        f"--split needs at least {len(shares)} groups and there are {len(sizes)}. The tiles, planes and crops of an "
        "image stay together, so add images or choose a finer --group.",
    )
    drawn, held = dict(packed), Counter[str]()
    for group, split in packed.items():
        held[split] += sizes[group] or 1
    for group in sorted(sizes.keys() - packed.keys(), key=lambda group: digest(options.seed, group)):
        drawn[group] = min(shares, key=lambda split: held[split] / shares[split])
        held[drawn[group]] += sizes[group]
    return drawn


def _check_no_leak(entries: Sequence[Entry], packed: dict[str, str]) -> None:
    seen: dict[object, str | None] = {}
    seen.update(packed.items())
    for entry in entries:
        for unit in (*entry.origins, entry.group):
            if (other := seen.setdefault(unit, entry.split)) != entry.split:
                what = f"The group '{unit}'" if isinstance(unit, str) else str(unit)
                raise UserError(
                    f"{what} is in both {other} and {entry.split} (see {entry.id}), which would inflate scores. "
                    "Put all its rows in one split."
                )
