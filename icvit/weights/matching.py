"""Which of a model's trained sources new data belongs to, and so how it is scaled."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from icvit.data.shards import MANIFEST, Channel, Source
from icvit.errors import UserError, require, suggest
from icvit.weights.description import Description, TrainedSource
from icvit.weights.units import other_units


class Scaling(NamedTuple):
    statistics: list[Channel] | None  # None scales each plane by its own
    origin: str  # where they come from, for the record
    nodata: float | None = None  # what marked missing pixels there
    dtype: str | None = None  # if they are the weights' own: of the images that gave them


def match_source(description: Description, channels: Sequence[str], chosen: str | None) -> TrainedSource | None:
    """The trained source that has these channels. Where several have, the user must have `chosen`."""
    fitting = [source for source in description.sources if set(channels) <= set(source.channel_names)]
    if chosen is not None:
        named = {source.name: source for source in description.sources}
        require(chosen in named, f"source={chosen} is not a source of these weights. {suggest(chosen, named)}")
        missing = [name for name in channels if name not in named[chosen].channel_names]
        require(not missing, f"source={chosen} has no channel {', '.join(missing)}. Choose channels with --channels.")
        return named[chosen]
    fitting = [source for source in fitting if len(source.channels) == len(channels)] or fitting
    require(
        len(fitting) <= 1,
        f"The channels {', '.join(channels)} fit several sources of these weights, each with its own scaling. "
        f"Choose one: {' or '.join(f'source={source.name}' for source in fitting)}.",
    )
    return fitting[0] if fitting else None


def finetuned_source(description: Description, channels: Sequence[str], chosen: str | None) -> TrainedSource:
    """As `match_source`, where there must be one: a finetuned model only knows the channels that it was trained on."""
    if matched := match_source(description, channels, chosen):
        return matched
    nearest = max(description.sources, key=lambda source: len(set(channels) & set(source.channel_names)))
    unknown = [name for name in channels if name not in nearest.channel_names]
    raise UserError(
        f"These weights were not finetuned on the channel {', '.join(unknown)}. Their source {nearest.name} has "
        f"{', '.join(nearest.channel_names)}. Choose among those with --channels, or name them so when packing."
    )


def own_source(description: Description, source: Source) -> str | None:
    """The name under which the model was trained on this very data, if it was."""
    same = [trained.name for trained in description.sources if trained.channels == source.manifest.channels]
    return same[0] if same else None


def choose_scaling(
    description: Description, source: Source | None, channels: Sequence[str], stats: str | None, chosen: str | None
) -> Scaling | None:
    """`stats` if the user gave it, else as in training. None if the weights do not say how to scale these channels.

    The `source` is the data to be scaled, where that is known beforehand.
    """
    if stats == "per-image" or (stats is None and description.normalize == "per-image"):
        return Scaling(None, "per-image", _nodata(description, channels, chosen))
    if stats == "data":
        if source is None:
            raise UserError("There is no data yet for stats=data. Give its shard folder as stats, or a JSON file.")
        return Scaling(pick_statistics(source.manifest.channels, channels, source.name), "data")
    if stats is not None:
        path = Path(stats).expanduser()
        statistics = pick_statistics(read_statistics(path), channels, stats)
        packed = (path / "index").is_dir()
        return Scaling(
            statistics, stats, Source(str(path)).nodata() if packed else _nodata(description, channels, chosen)
        )
    trained = match_source(description, channels, chosen)
    if trained is None:
        return None
    if chosen is None and source is not None:
        if _is_named_alike_by_chance(description, trained, source):
            return None
        require(
            not (description.as_stored and source.manifest.converted),
            f"{source.name} was packed with {source.manifest.converted} applied, and icvit 0.1.0 trained these weights "
            "on numbers as they were stored. If their files had the same tags, pack these with --as-stored. If not, "
            f"give source={trained.name}.",
        )
        if trained.dtype != source.manifest.units:  # equal names in another type are in other units
            return None
    statistics = pick_statistics(trained.channels, channels, trained.name)
    if source is not None:
        seen = pick_statistics(source.manifest.channels, channels, source.name)
        if cause := other_units(seen, source.manifest.units, statistics, trained.dtype):
            require(chosen is None, f"{source.name}: {cause} Pack it as it was stored, or scale it with stats=data.")
            return None
    return Scaling(statistics, f"weights:{trained.name}", trained.nodata, trained.dtype)


def _nodata(description: Description, channels: Sequence[str], chosen: str | None) -> float | None:
    """That of the trained sources which have these channels, if they agree."""
    fitting = [source for source in description.sources if set(channels) <= set(source.channel_names)]
    values = {source.nodata for source in fitting if chosen in (None, source.name)}
    # 0 is a valid value in most images, so it takes named channels to show that these are of the same kind.
    return values.pop() if len(values) == 1 and (channels or values != {0}) else None


def _is_named_alike_by_chance(description: Description, trained: TrainedSource, source: Source) -> bool:
    """Unnamed channels (c0, c1, ...) are, unless the data is the very same, or a classifier only knows those."""
    unnamed = all(re.fullmatch(r"c\d+", name) for name in source.channel_names)
    return unnamed and not description.finetuned and own_source(description, source) != trained.name


def read_statistics(path: Path) -> list[Channel]:
    """From a shard folder, its manifest, or the output of `icvit inspect --json`."""
    try:
        content = json.loads((path / MANIFEST if path.is_dir() else path).read_bytes())
        (only,) = content.get("sources", [content])
        channels = [
            Channel(row["name"], float(row["mean"]), float(row["std"]), row.get("min", 0), row.get("max", 0))
            for row in only["channels"]
        ]
        if not all(math.isfinite(channel.mean) and 0 <= channel.std < math.inf for channel in channels):
            raise ValueError("a mean or std is not finite, or a std is negative")
        return channels
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"stats={path} is not `data`, `per-image`, a shard folder, or a JSON file that lists one source's "
            f"`channels`, each with a name, mean and std ({error})."
        ) from error


def pick_statistics(statistics: Sequence[Channel], names: Sequence[str], origin: str) -> list[Channel]:
    known = {channel.name: channel for channel in statistics}
    for name in names:
        require(name in known, f"{origin} has no statistics for the channel '{name}'. {suggest(name, known)}")
    return [known[name] for name in names]
