"""What finetuned weights of the first release have learned. They have no memory, only their sources' statistics."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icvit.data.labels import has_labels, train_and_validation
from icvit.data.shards import Source
from icvit.errors import UserError
from icvit.packing.record import Record
from icvit.runs.run import Run
from icvit.targets.classes import class_target
from icvit.weights.description import TrainedSource
from icvit.weights.learned_images import LearnedImages
from icvit.weights.store import Weights

NEAR = 0.1  # of a channel's standard deviation, and of the number of train rows


def learned_images_of(weights: Weights | None, sources: Sequence[Source]) -> LearnedImages | None:
    """Their own, or else as many as can be inferred."""
    if weights is None or weights.memory:
        return weights.memory if weights else None
    found = InferredTrainRows(weights, sources).found
    return LearnedImages.joined([LearnedImages.of(source, rows) for source, rows in found]) if found else None


class InferredTrainRows:
    """The rows that the weights were trained on, found among `sources` or where their run says that they lay."""

    def __init__(self, weights: Weights, sources: Sequence[Source]) -> None:
        self.weights = weights
        self.found: list[tuple[Source, pa.Table]] = []
        self.lost: list[TrainedSource] = []
        for trained in weights.description.sources if weights.description.finetuned else ():
            candidates = ((source, self._rows(trained, source)) for source in [*sources, *self._run_sources()])
            if pair := next(((source, rows) for source, rows in candidates if rows), None):
                self.found.append(pair)
            else:
                self.lost.append(trained)

    def knows(self, source: Source, rows: pa.Table) -> np.ndarray:
        """(n,) for `rows` of the source's identified table. Where the trained set is lost, a look-alike is suspect."""
        known = np.zeros(len(rows), bool)
        for origin, learned in self.found:
            if origin is source:
                known |= pc.is_in(rows["row"], learned["row"]).to_numpy()
            elif set(origin.channel_names) & set(source.channel_names):
                known |= LearnedImages.of(origin, learned).knows(source, rows, set(origin.channel_names))
        if any(_looks_like(trained, source) for trained in self.lost):
            if _was_drawn(source) and pc.any(pc.not_equal(rows["split"], "train")).as_py():
                raise UserError(
                    f"{self.weights.address} was finetuned on images like those of {source.name} with other splits, "
                    "and is too old to remember which. Score it on the set as it was split then, or finetune again."
                )
            known |= pc.equal(rows["split"], "train").to_numpy()
        return known

    def _run_sources(self) -> list[Source]:
        run, sources = Run(Path(self.weights.address).expanduser()), []
        for address in run.record().get("addresses", ()) if run.exists() else ():
            with suppress(UserError):
                sources.append(Source(address))
        return sources

    def _rows(self, trained: TrainedSource, source: Source) -> pa.Table | None:
        """Those that were trained on, if `source` is the trained one or has grown from it by --append."""
        numbers = [number for number, shard in enumerate(source.manifest.shards) if shard.split == "train"]
        totals = list(accumulate(source.manifest.shards[number].samples for number in numbers))
        same = trained.channels == source.manifest.channels
        if not (same or (trained.samples in totals[:-1] and _within(trained, source))):
            return None
        recipe = self.weights.description.recipe
        if same and recipe.get("keep") == "best" and has_labels(source):
            return train_and_validation(source, recipe.get("seed", 0), first_release=True)[0]
        return source.table("train").slice(0, trained.samples)


def _within(trained: TrainedSource, source: Source) -> bool:
    return trained.channel_names == source.channel_names and all(
        now.min <= then.min and then.max <= now.max
        for then, now in zip(trained.channels, source.manifest.channels, strict=True)
    )


def _looks_like(trained: TrainedSource, source: Source) -> bool:
    now = {channel.name: channel for channel in source.manifest.channels}
    pairs = [(then, now[then.name]) for then in trained.channels if then.name in now]
    if not pairs or not has_labels(source) or abs(source.count("train") - trained.samples) > NEAR * trained.samples + 1:
        return False
    train = source.table("train").filter(pc.field("label").is_valid())
    return class_target(train).names(train) == trained.classes and all(
        abs(then.mean - now.mean) <= NEAR * then.std for then, now in pairs
    )


def _was_drawn(source: Source) -> bool:
    with suppress(UserError):  # a remote set, or one without its record
        return bool(Record.load(Path(source.address)).options.split)
    return False
