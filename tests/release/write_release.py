"""Write the files that test_release.py opens. Run it with the code of the first release, never with today's:

git worktree add ../release 3d26e6d
PYTHONPATH=../release python tests/release/write_release.py
"""

import csv
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np

import icvit
from icvit.weights.store import load_weights

FILES = Path(__file__).parent.resolve() / "files"
CHANNELS = ["dna", "actin"]
EXACT = ["precision=fp32", "compile=false", "workers=0"]
TRAINING = [*EXACT, "batch_size=8", "steps=6", "checkpoint_every=3", "eval_every=3", "log_every=1"]
MODEL = "model={width: 8, depth: 2, heads: 2, patch_size: 4, image_size: 16}"
HEADS = ["head={prototypes: 12, hidden: 10, bottleneck: 6}", "crops={local_count: 2, local_size: 8}"]

# Run -> its command, settings and starting weights. What they leave out had the release's default.
RUNS = {
    "pretraining": ("pretrain", [MODEL, *HEADS, *TRAINING], None),
    "finetuning": ("finetune", ["dcvit", "pooling.hidden=6", *TRAINING], "backbone"),
    "finetuning-imported": ("finetune", TRAINING, "imported"),
}
WEIGHTS = [*RUNS, "backbone", "finetuned", "transformers"]


def images():
    """Not square, of unequal brightness and some with a hot pixel, so that any other scaling or fit would show."""
    rng = np.random.default_rng(0)
    stripes = np.arange(24) // 2 % 2 * (np.arange(30) % 2)[:, None, None, None]
    pixels = (rng.poisson(20, (30, 2, 16, 24)) + 30 * stripes) * rng.integers(1, 5, (30, 2, 1, 1))
    pixels[::7, 0, 3, 11] = 4000
    return pixels.astype("uint16")


def train(run):
    command, settings, weights = RUNS[run]
    return getattr(icvit, command)(*settings, data="shards", weights=weights, out=run)


def logged(run):
    """Step -> the losses and validation scores, which unlike the timings are the same in every run."""
    steps = {}
    for row in map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()):
        kept = {key: value for key, value in row.items() if re.search("loss|^val_|^knn/", key)}
        steps.setdefault(str(row["step"]), {}).update(kept)
    return steps


def features(weights):
    return icvit.load(weights, *EXACT).embed(images()[:8])


def documented_settings(page):
    """Command -> the keys that docs/config.md lists for it."""
    sections = re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", page.read_text(), re.MULTILINE | re.DOTALL)
    return {title: re.findall(r"^\| `([\w.]+)` \|", text, re.MULTILINE) for title, text in sections}


def _pack():
    with tempfile.TemporaryDirectory() as raw:
        rows = [("path", "label", "split", "well")]
        for number, image in enumerate(images()):
            np.save(f"{raw}/{number}.npy", image)
            split = ("train", "train", "train", "val", "test")[number // 2 % 5]
            rows.append((f"{number}.npy", ("flat", "striped")[number % 2], split, f"A{number:02d}"))
        with Path(raw, "manifest.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
        icvit.shards(f"{raw}/manifest.csv", "shards", channels=CHANNELS, axes="CYX", name="cells", workers=1)


def _cut_off(run):
    """Leave the run as a kill after its first checkpoint would."""
    max(Path(run, "checkpoints").iterdir()).unlink()
    metrics, record = Path(run, "metrics.jsonl"), Path(run, "run.json")
    metrics.write_text("".join(row for row in metrics.read_text().splitlines(True) if json.loads(row)["step"] <= 3))
    record.write_text(record.read_text().replace(f"{FILES}/", ""))
    for path in Path(run).iterdir():
        if path.name not in ("checkpoints", "config.yaml", "metrics.jsonl", "run.json"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def main():
    shutil.rmtree(FILES, ignore_errors=True)
    FILES.mkdir()
    os.chdir(FILES)
    _pack()
    icvit.export(train("pretraining"), out="backbone")
    icvit.export("backbone", out="transformers", format="transformers")
    shutil.copytree("transformers", "imported", ignore=shutil.ignore_patterns("icvit.json", "README.md"))
    icvit.export(train("finetuning"), out="finetuned")
    train("finetuning-imported")
    expected = {"logged": {run: logged(run) for run in RUNS}}
    arrays = {f"finished {run}": features(run) for run in RUNS}
    for run in RUNS:
        _cut_off(run)
    arrays |= {weights: features(weights) for weights in WEIGHTS}
    arrays["logits"] = icvit.load("finetuned").logits(images()[:8]).detach().numpy()
    for weights in ("backbone", "finetuned"):
        icvit.embed(*EXACT, weights=weights, data="shards", out=f"{weights}.parquet")
    icvit.evaluate("knn", *EXACT, "cache=false", weights="backbone", data="shards")
    expected["fingerprints"] = {weights: load_weights(weights).fingerprint for weights in [*WEIGHTS, "imported"]}
    expected["fingerprints"]["shards"] = icvit.ShardDataset("shards").source.fingerprint
    expected["settings"] = documented_settings(Path(icvit.__file__).parents[1] / "docs" / "config.md")
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    np.savez("expected.npz", **arrays)


if __name__ == "__main__":
    main()
