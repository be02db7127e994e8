"""`icvit finetune`: a classifier on all channels, from pretrained weights or from scratch."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa
import torch

from icvit import distributed, hardware
from icvit.config import Settings
from icvit.console import hushed, say
from icvit.data.augment.drop_path import drop_rates
from icvit.data.labels import (
    TrainLabels,
    class_numbers,
    is_multi_label,
    labelled_rows,
    tells_classes_apart,
    train_and_validation,
)
from icvit.data.loader import TrainingSamples
from icvit.data.order import source_shares
from icvit.data.scaling import statistics_for
from icvit.data.shards import Source
from icvit.errors import require
from icvit.evaluation.accuracy import score_rows
from icvit.files import Addresses
from icvit.inference.config import EmbedConfig, FeatureConfig
from icvit.inference.encoder import Encoder
from icvit.methods import adaptive
from icvit.methods.supervised.batches import SupervisedBatches
from icvit.methods.supervised.config import FinetuneConfig
from icvit.methods.supervised.objective import SupervisedObjective
from icvit.training.request import RunRequest, adapt, announce, batch_layout, shape_model
from icvit.training.train import train
from icvit.weights.description import Description, TrainedSource
from icvit.weights.first_release import learned_images_of
from icvit.weights.learned_images import LearnedImages
from icvit.weights.store import Weights, header
from icvit.weights.transfer import load_into_channel_vit


def finetune(*settings: str, data: Addresses, out: str | Path, weights: str | Path | None = None) -> Path:
    """Start or resume the run in `out`. `settings` are presets, YAML files and `key=value` pairs."""
    device = hardware.pick_device()
    with distributed.process_group(device):
        request = RunRequest(FinetuneConfig, settings, data, out, weights, resolve)
        if not request.finished():
            train(request, partial(Supervised, first_release=request.first_release), device)
    return request.run.folder


def dry_run(
    *settings: str, data: Addresses, out: str | Path, weights: str | Path | None = None
) -> RunRequest[FinetuneConfig]:
    """Raise the mistakes that `finetune` would, without training or writing."""
    request = RunRequest(FinetuneConfig, settings, data, out, weights, resolve)
    with hushed():
        Supervised(request.config, request.sources, request.start, torch.device("cpu"), request.first_release)
    return request


def resolve(config: FinetuneConfig, settings: Settings, request: RunRequest[FinetuneConfig]) -> adaptive.Values:
    sources, start = request.sources, request.start
    require(
        config.parallel != "fsdp" or len(sources) == 1,  # each source in a micro-batch is a pass through the blocks
        "parallel=fsdp finetunes on one source: with several, processes would fall out of step. Use parallel=ddp.",
    )
    require(start or not config.freeze_backbone, "freeze_backbone=true needs --weights to freeze.")
    adapted = shape_model(config, settings, request)
    config.model.in_channels = 1
    train = [_rows(config, source, request.first_release)[0] for source in sources]
    if config.classifier.multi_label is None:
        config.classifier.multi_label = any(map(is_multi_label, train))
        config.classifier.__post_init__()
    rows = sum(map(len, train))
    config.count_steps(rows)
    if "steps" not in settings and (config.steps or 0) < adaptive.LEAST_FINETUNING_STEPS:  # giving epochs sets it too
        adapted |= adapt(config, settings, {"steps": adaptive.LEAST_FINETUNING_STEPS})
    adapted |= adapt(config, settings, adaptive.finetuning(config, rows, pretrained=start is not None))
    config.resolve(rows)
    return adapted


def _rows(config: FinetuneConfig, source: Source, first_release: bool) -> tuple[pa.Table, pa.Table | None]:
    """Rows to train and to validate on. Train rows are only held out where the best weights must be chosen."""
    if config.keep == "best" or (source.count("val") and config.eval_every != 0):
        train, validation = train_and_validation(source, config.seed, first_release)
        if config.keep == "best" or tells_classes_apart(validation):
            return train, validation
    return labelled_rows(source, "train"), None


class Supervised:
    """The objective of a finetuning run, its batches and its validation."""

    def __init__(
        self,
        config: FinetuneConfig,
        sources: Sequence[Source],
        start: Weights | None,
        device: torch.device,
        first_release: bool = False,
    ) -> None:
        self.config, self.sources = config, sources
        multi_label = bool(config.classifier.multi_label)
        train, self.validation = zip(*(_rows(config, source, first_release) for source in sources), strict=True)
        labels = [TrainLabels(source, rows, multi_label) for source, rows in zip(sources, train, strict=True)]
        for source, rows, known in zip(sources, self.validation, labels, strict=True):
            if rows is not None:  # an unknown class should stop the run now, not at its first score
                class_numbers(rows, known.classes, source.name, multi_label)
                require(
                    first_release or tells_classes_apart(rows),
                    f"The val rows of {source.name} all have one class, so they cannot tell which weights are best. "
                    "Add val rows of other classes, or set keep=last.",
                )
        self.shares = source_shares(sources, config.data.weights, [len(rows) for rows in train])
        self.batches = self._batches(train, labels)
        trained = [TrainedSource.of(source, known.classes) for source, known in zip(sources, labels, strict=True)]
        recipe = {key: getattr(config, key) for key in ("steps", "batch_size", "seed", "keep")}
        recipe |= {"job": "finetune", "start": Path(start.address).name if start else "scratch"}
        data = config.data
        self.description = Description(config.model, data.normalize, trained, recipe, config.architecture(), data.fit)
        torch.manual_seed(config.seed)
        model = self.description.channel_vit()
        millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
        say(f"Finetuning {self.description.kind()} of {millions:.1f}M parameters.")
        new = load_into_channel_vit(model, start, self.description) if start else list(model.state_dict())
        self.objective = SupervisedObjective(config, model, labels, new).to(device)
        self.train, self.start = train, start
        self.flop_per_image = config.flop_per_image(self.shares @ [len(source.channel_names) for source in sources])
        announce(config, sources, self.shares, [len(rows) for rows in train])

    @cached_property
    def header(self) -> dict[str, Any]:
        memory = None
        if distributed.rank() == 0:  # which alone saves
            earlier = learned_images_of(self.start, self.sources)
            memory = LearnedImages.joined(
                [*map(LearnedImages.of, self.sources, self.train), *([earlier] if earlier else [])]
            )
        return header(self.description, self.objective.weights_prefix, memory)

    def _batches(self, train: Sequence[pa.Table], labels: Sequence[TrainLabels]) -> SupervisedBatches:
        config, layout = self.config, batch_layout(self.config)
        return SupervisedBatches(
            TrainingSamples(self.sources, self.shares, config.data.normalize, config.seed, layout.group_size, train),
            labels,
            layout,
            config.sampling,
            config.masking,
            config.augment,
            config.distort,
            config.mix,
            config.model.image_size,
            (config.model.image_size // config.model.patch_size) ** 2,
            drop_rates(config.drop_path, config.model.depth, uniform=False),
            config.loss.sources == "sum",
            config.data.fit == "pad",
            self._chooses_levels(),
        )

    def _chooses_levels(self) -> bool:
        """Brightness is the label in some sets and a field's gain in others. Validation tells which."""
        return self.config.keep == "best" and self.config.data.normalize == "levels"

    def validator(
        self, sources: Sequence[Source], request: RunRequest[FinetuneConfig]
    ) -> Callable[[int], dict[str, float]]:
        return partial(self.validate, sources)

    def validate(self, sources: Sequence[Source], step: int) -> dict[str, float]:
        """Score the current weights with all channels, and keep them if they are the best so far."""
        config, levels = self.config, True
        measure = "mean_average_precision" if config.classifier.multi_label else config.best_by
        if not (scores := self._scores(sources, measure, levels)):
            return {}
        if self._chooses_levels():
            without, count = self._scores(sources, measure, False), sum(len(rows or ()) for rows in self.validation)
            if fmean(without.values()) > fmean(scores.values()) + 0.5 / count**0.5:  # the greatest standard error
                scores, levels = without, False
        mean = fmean(scores.values())
        if self.objective.keep_if_best(mean, levels) or config.keep == "last":
            say(
                f"Validation {measure} at step {step}: {mean:.1%}{'' if levels else ' without levels'}"
                + (", the best so far" if config.keep == "best" else "")
            )
        return (
            scores
            | {f"val_{measure}": mean}
            | ({"val_best": float(self.objective.best_score)} if config.keep == "best" else {})
        )

    def _scores(self, sources: Sequence[Source], measure: str, levels: bool) -> dict[str, float]:
        config, scores, features = self.config, {}, FeatureConfig(levels=levels)
        settings = EmbedConfig(features=features, workers=config.workers, precision=config.precision, compile="false")
        for number, (source, rows) in enumerate(zip(sources, self.validation, strict=True)):
            if rows is not None:
                statistics = statistics_for(config.data.normalize, source.manifest.channels)
                encoder = Encoder(
                    self.objective.model, self.description, source, source.channel_names, statistics, settings, number
                )
                scores[f"val_{measure}/{source.name}"] = score_rows(encoder, rows, quiet=True)[measure]
        return scores
