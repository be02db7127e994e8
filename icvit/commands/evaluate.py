"""`icvit eval`: scores of encoders and of tables of features on labelled data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from icvit import config as configs
from icvit import distributed, hardware
from icvit.console import say, say_once
from icvit.data.shards import Source
from icvit.errors import UserError, first_line, require, suggest
from icvit.evaluation import frozen
from icvit.evaluation.accuracy import accuracy
from icvit.evaluation.comparison import JACKKNIFE, Result, compare
from icvit.evaluation.config import EvalConfig, Split
from icvit.evaluation.learned import scorable
from icvit.evaluation.results import save_result
from icvit.evaluation.subsets import subsets
from icvit.files import Addresses
from icvit.inference.feature_tables import FeatureTable
from icvit.inference.features import EncoderFeatures, FeatureSource, features_of
from icvit.inference.opening import Given, NamedEncoder, load_all
from icvit.inference.table_features import TableFeatures
from icvit.packing.ownership import SKIPPED
from icvit.packing.sources import open_sources
from icvit.reporting.comparison import output_files, write_results

FROZEN = {"knn": frozen.knn, "linear": frozen.linear}  # they take features from anywhere
PROTOCOLS = (*FROZEN, "accuracy", "subsets")


def evaluate(
    protocol: str,
    *settings: str,
    data: Addresses,
    weights: Given | Sequence[Given] = (),
    features: Any = (),
    split: Split = "test",
    channels: Sequence[str] | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
) -> list[Result]:
    """One result for each of `weights` and `features` on each source. One that failed has only its `error`.

    `weights` may be functions too, and `features` data frames. If nothing could be scored, the first error is raised.
    """
    encoders, tables = list(map(NamedEncoder, _several(weights))), _several(features)
    config = configs.load(EvalConfig, settings)
    files = check(protocol, config, encoders, tables, split, channels, out, overwrite)
    job = _Job(protocol, split, channels, hardware.find_device())
    with distributed.process_group(job.device):
        sources = open_sources(data)
        for source in sources:
            source.channel_indices(job.partial(config))  # a wrong name should not wait for the first score
            if (skipped := Path(source.address) / SKIPPED).exists():
                say(f"{source.name} lacks the images listed in {skipped}, and is scored without them.")
        job.has_several = (len(encoders) + len(tables)) * len(sources) * len(_each_label(config)) > 1
        words = _same_search(protocol, settings, load_all(encoders, job.loading), tables)
        for named, own in [(named, named.configure(EvalConfig, words)) for named in encoders]:
            for source in sources:
                job.score_encoder(named, source, own)
        for number, table in enumerate(tables, 1):
            job.score_table(table, str(table) if isinstance(table, str | Path) else f"table {number}", sources, config)
        if len(job.errors) == len(job.results):
            raise job.errors[0]
        compare(job.results)
        compare([result["partial"] for result in job.results if "partial" in result])
        for file in files if distributed.rank() == 0 else ():
            write_results(file, job.results)
            say(f"Wrote {file}")
    return job.results


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple | Iterator) else [given]


def check(
    protocol: str,
    config: EvalConfig,
    encoders: Sequence[NamedEncoder],
    tables: Sequence[Any],
    split: str,
    channels: Sequence[str] | None,
    out: str | Path | None,
    overwrite: bool,
) -> list[Path]:
    """Finds the mistakes that need nothing opened, and gives the files to write."""
    require(protocol in PROTOCOLS, f"'{protocol}' is not a protocol. {suggest(protocol, PROTOCOLS)}")
    require(split in ("val", "test"), f"split is '{split}'. Choose val or test.")
    require(encoders or tables, f"eval {protocol} needs --weights, such as a run, hf:owner/name or intensity.")
    for name, given in (("fractions", config.fractions), ("label", config.label), ("--features", tables)):
        require(protocol in FROZEN or not given, f"{name} only applies to knn and linear.")
    require(not (tables and channels), "--channels cannot choose among a table's columns. Score --features apart.")
    return output_files(Path(out).expanduser(), protocol, "folds" if config.folds else split, overwrite) if out else []


def _same_search(protocol: str, settings: Sequence[str], encoders: list[NamedEncoder], tables: list[Any]) -> list[str]:
    """Only a ViT's probe could also choose among its blocks, which would favour it over other encoders."""
    vits = [named.is_vit for named in encoders] + [False] * len(tables)
    if protocol != "linear" or len(set(vits)) < 2 or "linear.features" in configs.gather(EvalConfig, settings):
        return list(settings)
    say("All probes search the same rates. With linear.features=grid, those of ViTs search their blocks too.")
    return [*settings, "linear.features=fixed"]


@dataclass
class _Job:
    protocol: str
    split: Split
    channels: Sequence[str] | None
    device: torch.device
    results: list[Result] = field(default_factory=list)
    errors: list[Exception] = field(default_factory=list)
    unloaded: dict[NamedEncoder, Exception] = field(default_factory=dict)
    has_several: bool = False  # scores

    def partial(self, config: EvalConfig) -> list[str] | None:
        return config.partial if not self.channels and self.protocol != "subsets" else None

    @contextmanager
    def loading(self, named: NamedEncoder) -> Iterator[None]:
        """A failure waits for its turn, so that the results keep the order of the encoders."""
        try:
            yield
        except Exception as error:
            self.unloaded[named] = error
            self._announce(named.title, error)

    def _announce(self, title: str, error: Exception) -> str:
        """At once, as the other scores may take hours, and a program may not look for errors."""
        message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {first_line(error)}"
        if self.has_several:
            say_once(f"No score for {title}: {message}")
        return message

    @contextmanager
    def attempt(self, about: Result, together: bool = False) -> Iterator[None]:
        """A failure becomes a result. Processes that work `together` cannot go on, as only one may have met it."""
        try:
            yield
        except Exception as error:
            if together and distributed.world_size() > 1:
                raise
            self.errors.append(error)
            self.results.append({"protocol": self.protocol, **about, "error": self._announce(about["weights"], error)})

    def score_encoder(self, named: NamedEncoder, source: Source, config: EvalConfig) -> None:
        if self.protocol == "subsets":
            config = replace(config, input=replace(config.input, rgb=False))
        about, opened = {"weights": named.title, "source": source.name}, []
        with self.attempt(about):
            if named in self.unloaded:
                raise self.unloaded[named]
            finetuned = named.weights and named.weights.description.finetuned
            own_classifier = self.protocol == "accuracy" or (self.protocol == "subsets" and finetuned)
            require(
                not (own_classifier and config.folds),
                "folds needs a classifier to fit anew. Use it with knn or linear.",
            )
            source = scorable(named.weights, source, self.split, config) if named.weights else source
            chosen = [self.channels, *filter(None, [self.partial(config)])]
            opened = [features_of(named.open(source, each, config, self.device, True), config.cache) for each in chosen]
        for labelled in _each_label(config) if opened else ():
            with self.attempt(about | _label(labelled), together=True):
                result, *partial = (self._score(features, labelled, named) for features in opened)
                self.results.append(result | ({"partial": partial[0]} if partial else {}))

    def score_table(self, table: Any, title: str, sources: Sequence[Source], config: EvalConfig) -> None:
        opened = []
        with self.attempt({"weights": title}):
            opened = [FeatureTable(Path(title).expanduser(), None if isinstance(table, str | Path) else table)]
        for source, labelled in ((source, each) for source in sources for each in _each_label(config) if opened):
            with self.attempt({"weights": title, "source": source.name} | _label(labelled)):
                features = TableFeatures(opened[0], source, config, self.device, labelled.label)
                self.results.append(self._result(title, features, labelled))

    def _score(self, features: EncoderFeatures, config: EvalConfig, named: NamedEncoder) -> Result:
        result = named.about() | self._result(named.title, features, config)
        if named.weights:
            save_result({key: value for key, value in result.items() if key != JACKKNIFE}, named.weights, config)
        return result

    def _result(self, title: str, features: FeatureSource, config: EvalConfig) -> Result:
        if self.protocol in FROZEN:
            scores = FROZEN[self.protocol](features, self.split, config)
        else:
            assert isinstance(features, EncoderFeatures)
            own = self.protocol == "accuracy"
            scores = accuracy(features.encoder, self.split, config) if own else subsets(features, self.split, config)
        return {
            "protocol": self.protocol,
            "weights": title,
            "source": features.source.name,
            **_label(config),
            "split": "folds" if config.folds else self.split,
            **scores,
            **features.about(),
            "data_fingerprint": features.source.fingerprint,
        }


def _each_label(config: EvalConfig) -> list[EvalConfig]:
    return [replace(config, label=[] if name == "label" else [name]) for name in config.label or ["label"]]


def _label(config: EvalConfig) -> Result:
    return {"label": config.label[0]} if config.label else {}
