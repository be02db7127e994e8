"""Finetuning on all channels with labels, from pretrained weights or from scratch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np
import pyarrow as pa

from icvit.config import Settings, flatten
from icvit.console import say
from icvit.data.augment.drop_path import drop_rates
from icvit.data.labels import labelled_rows, tells_classes_apart, train_and_validation
from icvit.data.shards import Source
from icvit.errors import require
from icvit.evaluation.accuracy import score_rows
from icvit.methods.adaptive import Values, adapt, shape_model
from icvit.methods.base import Method, Validate
from icvit.methods.supervised.batches import SupervisedBatches
from icvit.methods.supervised.config import LEAST_FINETUNING_STEPS, FinetuneConfig, adaptive_defaults
from icvit.methods.supervised.objective import SupervisedObjective
from icvit.targets.base import packed_target
from icvit.targets.classes import MultiLabel, class_target
from icvit.targets.measures import written
from icvit.targets.train_labels import TrainLabels
from icvit.training.request import RunRequest
from icvit.weights.learned_images import LearnedImages
from icvit.weights.transfer import load_into_channel_vit


def _rows(config: FinetuneConfig, source: Source, first_release: bool) -> tuple[pa.Table, pa.Table | None]:
    """Rows to train and to validate on. Train rows are only held out where the best weights must be chosen."""
    column = config.target().column
    if config.keep == "best" or (source.count("val") and config.eval_every != 0):
        train, validation = train_and_validation(source, config.seed, first_release, column)
        if config.keep == "best" or tells_classes_apart(validation):
            return train, validation
    return labelled_rows(source, "train", column=column), None


def _choose_target(config: FinetuneConfig, sources: Sequence[Source]) -> None:
    """That of the shards, unless the user has named one."""
    if config.classifier.target is None:
        kinds = {packed_target(source) for source in sources}
        held = ", ".join(f"{source.name} has {source.manifest.target or 'classes'}" for source in sources)
        require(len(kinds) == 1, f"A model predicts one kind of target, and {held}. Finetune on each kind apart.")
        config.classifier.target = kinds.pop()


def _suit_target(config: FinetuneConfig, settings: Settings, sources: Sequence[Source]) -> Values:
    """A target's defaults keep its truth true, so they hold even with adapt=false."""
    target, frozen = config.target(), config.freeze_backbone or bool(config.lora.rank)
    adapts, config.adapt = config.adapt, True
    chosen = adapt(config, settings, target.defaults(sources, config.model, frozen))
    config.adapt, values = adapts, flatten(config)
    for key, needed in target.fixed.items():
        require(
            np.array_equal(values[key], needed),
            f"{key}={values[key]} does not suit {target.outputs_noun}, which need {needed}. Leave it out.",
        )
    return chosen


class Supervised(Method[FinetuneConfig]):
    name, schema = "supervised", FinetuneConfig
    objective: SupervisedObjective

    @classmethod
    def resolve(cls, config: FinetuneConfig, settings: Settings, request: RunRequest[FinetuneConfig]) -> Values:
        sources, start = request.sources, request.start
        require(
            config.parallel != "fsdp" or len(sources) == 1,  # each source in a micro-batch is a pass through the blocks
            "parallel=fsdp finetunes on one source: with several, processes would fall out of step. Use parallel=ddp.",
        )
        for key, frozen in (("freeze_backbone", config.freeze_backbone), ("lora.rank", config.lora.rank)):
            require(start or not frozen, f"{key} needs --weights to freeze.")
        _choose_target(config, sources)
        adapted = shape_model(config, settings, request)
        suited = _suit_target(config, settings, sources)
        config.model.in_channels = 1
        train = [_rows(config, source, request.first_release)[0] for source in sources]
        if config.classifier.multi_label is None:
            config.classifier.multi_label = any(isinstance(class_target(rows), MultiLabel) for rows in train)
        config.classifier.__post_init__()
        rows = sum(config.target().examples(part, config.model.image_size) for part in train)
        config.count_steps(rows)
        if "steps" not in settings and (config.steps or 0) < LEAST_FINETUNING_STEPS:  # giving epochs sets it too
            adapted |= adapt(config, settings, {"steps": LEAST_FINETUNING_STEPS})
        defaults = adaptive_defaults(config, rows, pretrained=start is not None)
        adapted |= adapt(config, settings, {key: value for key, value in defaults.items() if key not in suited})
        config.resolve(rows)
        return adapted | suited

    def train_rows(self) -> Sequence[pa.Table]:
        self.train, self.validation = zip(
            *(_rows(self.config, s, self.first_release) for s in self.sources), strict=True
        )
        return self.train

    def build(self) -> None:
        config, self.target = self.config, self.config.target()
        labels = list(map(self._labels, self.sources, self.train, self.validation))
        rates = drop_rates(config.drop_path, config.model.depth, uniform=False)
        self.batches = SupervisedBatches(self.samples, labels, self.layout, config, rates)
        recipe = {"seed": config.seed, "keep": config.keep}
        described = self.describe(recipe, config.architecture(), [known.classes for known in labels])
        pairs = zip(described.sources, labels, strict=True)
        scaled = [replace(source, span=known.span, pixel_sizes=known.pixel_sizes) for source, known in pairs]
        self.description = replace(described, sources=scaled)
        model = self.description.channel_vit()
        millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
        say(f"Finetuning {self.description.kind()} of {millions:.1f}M parameters.")
        new = load_into_channel_vit(model, self.start, self.description) if self.start else list(model.state_dict())
        self.objective = SupervisedObjective(config, model, self.target, labels, new)
        self.weights_prefix = "best." if config.keep == "best" else "model."
        self.flop_per_image = config.flop_per_image(self.shares @ [len(s.channel_names) for s in self.sources])

    def _labels(self, source: Source, train: pa.Table, validation: pa.Table | None) -> TrainLabels:
        labels, noun = self.target.train_labels(source, train), self.target.truth_noun
        labels.check(self.config.model.image_size)
        require(
            self.target.varies(train, source, labels.classes),
            f"The train rows of {source.name} all have one {noun}, which leaves nothing to learn. Add others.",
        )
        if validation is not None:  # an unknown class should stop the run now, not at its first score
            require(
                self.target.varies(validation, source, labels.classes)
                or self.first_release
                or self.config.keep == "last",
                f"The val rows of {source.name} all have one {noun}, so they cannot tell which weights are best. "
                "Add val rows that differ, or set keep=last.",
            )
        return labels

    def learned_images(self) -> LearnedImages:
        earlier = super().learned_images()
        return LearnedImages.joined([*map(LearnedImages.of, self.sources, self.train), *([earlier] if earlier else [])])

    def validator(self, sources: Sequence[Source], first_scores: dict[str, float]) -> Validate:
        return partial(self.validate, sources)

    def validate(self, sources: Sequence[Source], step: int) -> dict[str, float]:
        """Score the current weights with all channels, and keep them if they are the best so far."""
        config, levels = self.config, True
        measure = config.best_by if self.target.measure == "accuracy" else self.target.measure
        if not (scores := self._scores(sources, measure, levels)):
            return {}
        if config.chooses_levels:
            without, count = self._scores(sources, measure, False), sum(len(rows or ()) for rows in self.validation)
            if fmean(without.values()) > fmean(scores.values()) + 0.5 / count**0.5:  # the greatest standard error
                scores, levels = without, False
        mean = fmean(scores.values())
        shown = written(measure, mean) + ("" if levels else " without levels")
        if self.objective.keep_if_best(mean, levels) or config.keep == "last":
            say(f"Validation {measure} at step {step}: {shown}{', the best so far' if config.keep == 'best' else ''}")
        best = {"val_best": float(self.objective.best_score)} if config.keep == "best" else {}
        return scores | {f"val_{measure}": mean} | best

    def _scores(self, sources: Sequence[Source], measure: str, levels: bool) -> dict[str, float]:
        scores = {}
        for number, (source, rows) in enumerate(zip(sources, self.validation, strict=True)):
            if rows is not None:
                encoder = self.encoder(self.objective.model, source, number, levels)
                scores[f"val_{measure}/{source.name}"] = score_rows(encoder, rows, quiet=True)[measure]
        return scores
