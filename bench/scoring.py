"""The speed of scoring, on synthetic features and images: CHAMMI's 1-NN, the linear probe and channel subsets."""

import csv
import json
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from bench.harness import Result
from icvit import hardware, memory
from icvit.commands.chammi import evaluate_chammi
from icvit.evaluation import chammi, chammi_files
from icvit.evaluation.config import EvalConfig, KnnConfig, LinearConfig
from icvit.evaluation.knn import knn_predict
from icvit.evaluation.knn_subsets import knn_on_subsets
from icvit.evaluation.linear import Probes
from icvit.evaluation.partitions import Partition
from icvit.evaluation.subsets import choose_subsets
from icvit.models.channel_vit import ChannelViT, ChannelViTConfig, EncoderConfig
from icvit.models.config import ViTConfig
from icvit.models.pooling import PoolingConfig
from icvit.models.vit import ViT
from icvit.packing.benchmarks.chammi import METADATA, PARTS

CPU = torch.device("cpu")
WIDTH = 384
CHAMMI_ROWS = {  # Train, then each task
    "Allen": (31_060, 12_419, 21_624),
    "HPA": (32_725, 13_051, 5_994, 15_166),
    "CP": (36_360, 13_065, 16_395, 10_075, 12_350),
}
GROUPS = 16  # of a leave-one-out task; the real counts are not at hand


def timed(work):
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def vit_like_features(labels, rng, separation):
    """As a ViT's are: far from the origin, correlated, and with most variance in a few directions."""
    spectrum = np.arange(1, WIDTH + 1, dtype=np.float32) ** -0.5
    centres = separation * rng.standard_normal((labels.max() + 1, WIDTH), np.float32)
    rotation = np.linalg.qr(rng.standard_normal((WIDTH, WIDTH), np.float32))[0]
    spread = (centres[labels] + rng.standard_normal((len(labels), WIDTH), np.float32)) * spectrum
    return spread @ rotation + 0.5 * rng.standard_normal(WIDTH, np.float32)


def write_chammi(folder):
    rng = np.random.default_rng(0)
    for name, part in PARTS.items():
        splits = rng.permutation(np.repeat(["Train", *part.tasks], CHAMMI_ROWS[name]))
        new = (splits == part.tasks[-1]) & bool(part.leave_out)
        labels = np.where(new, rng.integers(4, 7, len(splits)), rng.integers(4, size=len(splits)))
        columns = {"file_path": range(len(splits)), "channel_width": [1] * len(splits), "Label": labels}
        columns |= {"train_test_split": splits} | {task: splits == task for task in part.tasks}
        columns[part.leave_out or "Structure"] = rng.integers(GROUPS, size=len(splits))
        chammi_files.write_features(folder, name, torch.from_numpy(vit_like_features(labels, rng, 0.25)))
        with (folder / name / METADATA).open("w", newline="") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def faiss_classifier(tasks, features, _config):
    import faiss

    unit = features.numpy().copy()
    faiss.normalize_L2(unit)

    def classify(train, scored):
        index = faiss.IndexFlatIP(WIDTH)
        index.add(unit[train])
        return tasks.labels[train[index.search(unit[scored], 1)[1][:, 0]]]

    return classify


def answer(work):
    print(json.dumps({"seconds": timed(work)[0], "peak_gb": memory.peak(CPU) / 1e9}))


def contend(name, folder):
    """In a process of its own. Only `command` is timed with its reading, checks and bootstrap."""
    if name == "command":
        return answer(lambda: evaluate_chammi(data=[folder], features=folder))
    hardware.keep_freed_memory()  # as every command does
    classifier = faiss_classifier if name == "faiss" else chammi.CLASSIFIERS["knn"]
    sources = [chammi.ChammiTasks.of(part, chammi_files.read_metadata(folder, part)) for part in PARTS]
    features = [chammi_files.read_features(folder / part / chammi_files.FEATURES) for part in PARTS]

    def predict():
        each = [
            tasks.predict(classifier(tasks, own, EvalConfig())) for tasks, own in zip(sources, features, strict=True)
        ]
        np.save(folder / name, torch.cat([predicted for by_task in each for predicted in by_task.values()]).numpy())

    return answer(predict)


def in_float64(folder, places):
    """The predictions at some `places` among those of all tasks. Near ties are beyond a float32 product."""
    predictions, start = [], 0
    for name in PARTS:
        tasks = chammi.ChammiTasks.of(name, chammi_files.read_metadata(folder, name))
        rows = np.concatenate(list(tasks.scored.values()))
        mine = places[(start <= places) & (places < start + len(rows))] - start
        unit = torch.nn.functional.normalize(chammi_files.read_features(folder / name / chammi_files.FEATURES).double())

        def classify(train, scored, tasks=tasks, unit=unit, doubtful=rows[mine]):
            predicted = torch.zeros(len(scored), dtype=torch.int64)
            for place in np.flatnonzero(np.isin(scored, doubtful)):
                predicted[place] = tasks.labels[train[(unit @ unit[scored[place]])[train].argmax()]]
            return predicted

        predictions += torch.cat(list(tasks.predict(classify).values()))[mine].tolist()
        start += len(rows)
    return np.array(predictions)


def bench_chammi(folder):
    write_chammi(folder)
    results = {
        name: json.loads(subprocess.check_output([sys.executable, "-m", "bench.scoring", name, folder]))
        for name in ("icvit", "faiss", "command")
    }
    ours, theirs = (np.load(folder / f"{name}.npy") for name in ("icvit", "faiss"))
    differing = np.flatnonzero(ours != theirs)
    right = (ours[differing] == in_float64(folder, differing)).sum()
    for row in results.values():
        row["speedup"] = results["faiss"]["seconds"] / row["seconds"]
    agreement = f"{len(differing)} of {len(ours):,} predictions differ, and float64 sides with icvit on {right}"
    return Result(f"CHAMMI, cosine 1-NN: {agreement}", results)


def bench_probe(_folder):
    """Both choose among 13 settings on the same validation rows, and are scored on others."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    rng, classes = np.random.default_rng(0), 14
    labels = rng.integers(classes, size=60_000)
    features = vit_like_features(labels, rng, 0.12)
    train, validation, test = np.split(np.arange(len(labels)), [32_000, 40_000])

    def ours():
        probes = Probes(torch.from_numpy(features), torch.from_numpy(labels), classes, LinearConfig(), 0, CPU)
        return probes.predict(Partition(train, test, validation), [slice(None)])[0].numpy()

    def theirs():
        scaled = StandardScaler().fit(features[train]).transform(features)
        with warnings.catch_warnings(action="ignore"):  # the weakest penalties stop at its default of 100 iterations
            models = [LogisticRegression(C=c).fit(scaled[train], labels[train]) for c in np.logspace(-4, 2, 13)]
        return max(models, key=lambda model: model.score(scaled[validation], labels[validation])).predict(scaled[test])

    runs = {"icvit": timed(ours), "scikit-learn": timed(theirs)}
    rows = {
        name: {"seconds": seconds, "speedup": runs["scikit-learn"][0] / seconds}
        | {"errors_percent": 100 * float((predicted != labels[test]).mean())}
        for name, (seconds, predicted) in runs.items()
    }
    return Result(f"Linear probe, {len(train):,} rows of {WIDTH} features, {classes} classes", rows)


@torch.no_grad()
def bench_subsets(_folder):
    """ViT-S/16. A frozen encoder's pass is timed on a few images, and scaled to the rows that k-NN is timed on."""
    hardware.keep_freed_memory()
    torch.manual_seed(0)
    chosen, vit, precision = choose_subsets(8, 255, 0), ViTConfig(), hardware.pick_precision("auto", CPU)
    decoupled = ChannelViTConfig(EncoderConfig(dsa=True), PoolingConfig(kind="dag"))
    model = ChannelViT(replace(vit, image_size=112), decoupled, [list("abcdefgh")], [161]).eval()
    images, ids, frozen = torch.randn(2, 8, 112, 112), torch.arange(8), ViT(vit).eval()
    with hardware.autocast(CPU, precision):
        passes = {
            "together": lambda: model.logits_on_subsets(images, ids, 0, chosen),
            "apart": lambda: torch.stack([model(images[:, s], ids[list(s)], 0)[1] for s in chosen], dim=1),
        }
        rounds = [{name: timed(work) for name, work in passes.items()} for _ in range(2)]
        (together, ours), (apart, theirs) = (min((r[name] for r in rounds), key=lambda r: r[0]) for name in passes)
        per_image = min(timed(lambda: frozen.features(torch.randn(3, 8, 224, 224), 4, True))[0] for _ in range(4)) / 3
    train, queries, labels = torch.randn(3000, 8, 2 * WIDTH), torch.randn(1000, 8, 2 * WIDTH), torch.randint(9, (3000,))
    one_pass = per_image * (len(train) + len(queries))
    voting, voted = timed(lambda: knn_on_subsets(train, labels, queries, chosen, KnnConfig()))
    plain = [knn_predict(train[:, s].flatten(1), labels, queries[:, s].flatten(1), KnnConfig()) for s in chosen[::16]]
    rows = {
        "DC-ViT, against separate passes": {"seconds": together, "baseline_seconds": apart, "ratio": together / apart}
        | {"differing": float((ours.argmax(2) != theirs.argmax(2)).sum())},
        "single-channel, against one pass": {"seconds": one_pass + voting, "baseline_seconds": one_pass}
        | {"ratio": 1 + voting / one_pass, "differing": float((voted[::16] != torch.stack(plain)).sum())},
    }
    return Result("255 subsets of 8 channels", rows)


BENCHMARKS = {"chammi": bench_chammi, "probe": bench_probe, "subsets": bench_subsets}

if __name__ == "__main__":
    contend(sys.argv[1], Path(sys.argv[2]))
