"""One training run and its scores. Each function returns {column: {set: value}}."""

import itertools
import json
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import icvit
from icvit import config as configs
from icvit.console import hushed, say
from icvit.data.shards import Source
from icvit.evaluation.config import KnnConfig
from icvit.evaluation.knn import knn_predict
from icvit.files import write_text
from icvit.methods.dino.config import PretrainConfig
from icvit.methods.supervised.config import FinetuneConfig
from icvit.runs.run import Run

MOST_FOLDS = 4
EAGER = [] if torch.cuda.is_available() else ["compile=false"]  # so that a machine's compiler changes no figure


def remembered(run, function, *arguments):
    """`function(run, *arguments)`, which is only called until it has once returned for these arguments."""
    key = json.dumps([function.__name__, *arguments], default=str)
    file = run.with_name(f"{run.name}.json")
    known = json.loads(file.read_text()) if file.exists() else {}
    if key not in known:
        with hushed():
            known[key] = function(run, *arguments)
        write_text(file, json.dumps(known))
        say(f"Done: {run.name}")
    return known[key]


def encoder(run, weights, settings, pooled, scored):
    """Pretrain, then score the frozen teacher on the test split."""
    icvit.pretrain(*settings, *EAGER, "eval_every=0", data=pooled, weights=weights, out=run)
    scores = {protocol: _accuracies(protocol, run, scored) for protocol in ("knn", "linear")}
    return scores | {"minutes": dict.fromkeys(scores["knn"], _minutes(run, PretrainConfig))}


def trial(run, settings, pooled, scored):
    icvit.pretrain(*settings, *EAGER, "eval_every=0", data=pooled, out=run)
    return cross_validate(run, [], scored)


def cross_validate(run, settings, scored):
    """By whole groups over the train and val rows, which are several times as many as val has."""
    scores = {"knn": {}, "linear": {}}
    for source in map(Source, scored):
        images = icvit.ShardDataset(source)
        rows = np.flatnonzero(images.rows["split"].to_numpy() != "test")
        features = icvit.load(run, *settings, source=source.name).embed([images[row]["image"] for row in rows])
        labels, groups = np.unique(images.labels[rows], return_inverse=True)[1], images.rows["group"].to_numpy()[rows]
        count = min(MOST_FOLDS, *(len(set(groups[labels == label])) for label in set(labels)))
        folds = list(StratifiedGroupKFold(count).split(features, labels, groups))
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.03, max_iter=1000))
        scores["linear"][source.name] = np.mean(cross_val_predict(probe, features, labels, cv=folds) == labels)
        x, y = torch.from_numpy(features), torch.from_numpy(labels)
        right = sum(int((knn_predict(x[a], y[a], x[b], KnnConfig()) == y[b]).sum()) for a, b in folds)
        scores["knn"][source.name] = right / len(rows)
    return scores


def classifier(run, weights, settings, data):
    """Finetune, then score with all channels, and with each one left out in turn."""
    icvit.finetune(*settings, *EAGER, data=data, weights=weights, out=run)
    source = Source(data)
    rests = itertools.combinations(source.channel_names, len(source.channel_names) - 1)
    partial = [_accuracies("accuracy", run, [data], channels=rest)[source.name] for rest in rests]
    best = [row["val_best"] for row in Run(run).metrics() if "val_best" in row]
    return {
        "val": {source.name: best[-1]} if best else {},
        "test": _accuracies("accuracy", run, [data]),
        "partial": {source.name: np.mean(partial)},
        "minutes": {source.name: _minutes(run, FinetuneConfig)},
    }


def _accuracies(protocol, run, data, **options):
    return {
        row["source"]: row["accuracy"] for row in icvit.evaluate(protocol, *EAGER, weights=run, data=data, **options)
    }


def _minutes(folder: Path, schema):
    """Spent on steps, over all the run's starts."""
    run = Run(folder)
    batch_size = configs.load(schema, [str(run.config_file)]).batch_size
    rows = [row for row in run.metrics() if "images_per_s" in row]
    steps = np.diff([0, *(row["step"] for row in rows)])
    return sum(count * batch_size / row["images_per_s"] for count, row in zip(steps, rows, strict=True)) / 60
