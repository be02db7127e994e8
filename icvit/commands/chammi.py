"""`icvit eval chammi`: CHAMMI's scores, of weights or of anyone's features."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from icvit import config as configs
from icvit import distributed, hardware
from icvit.console import say
from icvit.data.shards import MANIFEST, Source
from icvit.errors import require
from icvit.evaluation import chammi_files
from icvit.evaluation.chammi import ChammiTasks, summarize
from icvit.evaluation.config import EvalConfig
from icvit.evaluation.learned import has_learned_labels, require_unlearned
from icvit.evaluation.results import save_result, scores_folder
from icvit.evaluation.standardizing import for_cosines
from icvit.files import Addresses, each_address
from icvit.inference.encoders.base import Encoder
from icvit.inference.features import EncoderFeatures, features_of
from icvit.inference.opening import NamedEncoder, load_all
from icvit.packing.benchmarks.chammi import PARTS
from icvit.packing.entries import digest
from icvit.packing.options import SPLITS
from icvit.packing.sources import open_sources

Scores = dict[str, dict[str, Any]]  # by `source/task`


def evaluate_chammi(
    *settings: str,
    data: Addresses,
    weights: Addresses = (),
    features: str | Path | None = None,
    out: str | Path | None = None,
    channels: Sequence[str] | None = None,
) -> list[dict[str, Any]]:
    """One result for each of `weights`, or one for the folder of `features`. The official files go to `out`."""
    data, weights = each_address(data), each_address(weights)
    require(bool(weights) != bool(features), "eval chammi scores either --weights or --features. Give one of them.")
    require(weights or not channels, "--channels needs --weights: a feature file does not say which channels it has.")
    config = configs.load(EvalConfig, ["chammi", *settings])
    require(
        not (config.folds or config.group or config.fractions or config.label),
        "CHAMMI's tasks take no folds, group, label or fractions.",
    )
    folder, device = Path(out).expanduser() if out else None, hardware.find_device()
    with distributed.process_group(device):
        if features:
            return [_score_features(Path(features).expanduser(), data, config, folder)]
        sources = _open_shards(data)
        tasks = _checked([ChammiTasks.of(source.name, source.table()) for source in sources])
        results = []
        for number, named in enumerate(load_all(list(map(NamedEncoder, weights))), 1):
            own = folder / str(number) if folder and len(weights) > 1 else folder
            config = named.configure(EvalConfig, ["chammi", *settings])
            encoders = [named.open(source, channels, config, device, True) for source in sources]
            results.append(_score_weights(named, encoders, tasks, config, own))
        return results


def _score_features(folder: Path, data: Sequence[str], config: EvalConfig, out: Path | None) -> dict[str, Any]:
    root = Path(data[0]).expanduser()
    if len(data) == 1 and "://" not in data[0] and not any(root.glob(f"*/{MANIFEST}")):
        tasks = _checked([ChammiTasks.of(name, chammi_files.read_metadata(root, name)) for name in PARTS])
    else:
        tasks = _checked([ChammiTasks.of(source.name, source.table()) for source in _open_shards(data)])
    files = [chammi_files.find_features(folder, part.name, len(part.rows)) for part in tasks]
    scores: Scores = {}
    for part, file in zip(tasks, files, strict=True):
        scores |= part.score(chammi_files.read_features(file), config)
    return {"features": str(folder)} | _conclude(scores, tasks, config, out, claimed=False)


def _score_weights(
    named: NamedEncoder, encoders: Sequence[Encoder], tasks: Sequence[ChammiTasks], config: EvalConfig, out: Path | None
) -> dict[str, Any]:
    weights = named.weights
    for source in (encoder.source for encoder in encoders):
        if weights and has_learned_labels(weights):
            rows = source.identified_table().filter(pc.field("split") == "test")
            require_unlearned(weights, source, rows, "task rows", "Finetune on CHAMMI's Train rows only.")
    beside = scores_folder(weights) if weights else None
    out = _claim_folder(encoders, config, out, beside) if distributed.rank() == 0 else None
    scores: Scores = {}
    for encoder, part in zip(encoders, tasks, strict=True):
        features = _in_table_order(features_of(encoder, config.cache), part)
        if encoder.mixed_scales:
            features = for_cosines(features, part.train)
        if out:
            chammi_files.write_features(out, part.name, features)
        scores |= part.score(features, config)
    result = named.about() | _conclude(scores, tasks, config, out, claimed=True)
    shared = {key: value for key, value in result.items() if key != "details"}
    for encoder, part in zip(encoders, tasks, strict=True):
        about = {"source": part.name, "data_fingerprint": encoder.source.fingerprint, "channels": encoder.channels}
        for task in part.scored:
            if weights:
                save_result(shared | about | {"split": task} | scores[f"{part.name}/{task}"], weights, config)
    return result


def _open_shards(data: Sequence[str]) -> list[Source]:
    """Allen, HPA and CP."""
    found = {source.name: source for source in open_sources(data)}
    missing = [name for name in PARTS if name not in found]
    require(
        not missing,
        f"{', '.join(data)} has no source {', '.join(missing)}. Give the folder that "
        "`icvit shards --format chammi` wrote.",
    )
    return [found[name] for name in PARTS]


def _checked(tasks: list[ChammiTasks]) -> list[ChammiTasks]:
    for part in tasks:
        if len(part.rows) != (published := PARTS[part.name].rows):
            say(f"{part.name} has {len(part.rows):,} rows and CHAMMI has {published:,}, so scores are not comparable.")
    return tasks


def _in_table_order(features: EncoderFeatures, tasks: ChammiTasks) -> Tensor:
    """Channel after channel, as the official files have them."""
    source, parts, splits = features.source, features.parts(features.asked), tasks.rows["split"].to_numpy()
    by_split = features.read(
        [split for split in SPLITS if source.count(split)],
        lambda every: every[:, parts].transpose(1, 2).flatten(1),
        apart=features.asked.channels == "concat",
    )
    places = np.concatenate([np.flatnonzero(splits == split) for split in SPLITS])
    return by_split[torch.from_numpy(places.argsort())]


def _claim_folder(
    encoders: Sequence[Encoder], config: EvalConfig, out: Path | None, beside: Path | None
) -> Path | None:
    """Where the official files go: `out`, or else `beside` the weights if they can."""
    typed = {key: value for key, value in vars(config.input).items() if value is not None or key != "rgb"}
    record = {
        "weights_fingerprint": encoders[0].fingerprint,
        "data": [[encoder.source.fingerprint, encoder.channels, encoder.precision] for encoder in encoders],
        "settings": encoders[0].settings() | {"input": typed | {"fit": encoders[0].fit}, "stats": config.stats},
    }
    if out:
        chammi_files.claim(out, record)
    elif beside:
        with suppress(OSError):  # a read-only run
            chammi_files.claim(folder := beside / f"chammi-{digest(record)[:8]}", record)
            return folder
    return out


def _conclude(
    scores: Scores, tasks: Sequence[ChammiTasks], config: EvalConfig, out: Path | None, claimed: bool
) -> dict[str, Any]:
    classifier = config.chammi.classifier
    metric = config.chammi.metric if classifier == "knn" else None
    if out and distributed.rank() == 0:
        say(f"Wrote {chammi_files.write_results(out, scores, classifier, metric, claimed)}")
    f1 = {task: score["macro_f1"] for task, score in scores.items()}
    complete = all(len(part.rows) == PARTS[part.name].rows for part in tasks)
    about = {"protocol": "chammi", "classifier": classifier, "metric": metric, "complete": complete}
    return about | {"tasks": f1, **summarize(f1), "details": scores}
