"""The papers' claims, tested with `tiny` on validation rows. It prints the table of docs/results.md.

    python -m eval.claims SHARDS --few SET --many SET [--out runs/claims] [--seeds 0 1]

SHARDS is a folder of labelled sets. --few and --many are sets with few and with many channels. The same command
again resumes.
"""

import argparse
import csv
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
from sklearn.model_selection import train_test_split

import icvit
from eval.study.measure import EAGER, remembered
from icvit.data.shards import Source
from icvit.data.sizes import typical_side
from icvit.packing.sources import open_sources

PRETRAINING_STEPS, FINETUNING_STEPS = 600, 300
LABEL_SHARE = 0.1
PLANES_A_STEP = 32  # in `tiny`


def pretrained(run, settings, data):
    started = time.process_time()
    icvit.pretrain("tiny", *settings, *EAGER, "eval_every=0", "workers=0", data=data, out=run)
    return time.process_time() - started


def frozen(run, data):
    results = (icvit.evaluate(protocol, weights=run, data=data, split="val") for protocol in ("knn", "linear"))
    return fmean(result["accuracy"] for (result,) in results)


def finetuned(run, weights, settings, data):
    """The last step's accuracy, so that the validation rows choose nothing."""
    words = ["tiny", f"steps={FINETUNING_STEPS}", "keep=last", "eval_every=0", *EAGER, *settings]
    icvit.finetune(*words, data=data, weights=weights, out=run)
    return icvit.evaluate("accuracy", weights=run, data=data, split="val")[0]["accuracy"]


def with_few_labels(folder, address):
    """A copy of the set with a share of each class's train rows, and all its val rows."""
    images = icvit.ShardDataset(source := Source(address))
    splits = images.rows["split"].to_numpy()
    train = np.flatnonzero(splits == "train")
    kept, _ = train_test_split(train, train_size=LABEL_SHARE, stratify=images.labels[train], random_state=0)
    folder.mkdir(exist_ok=True)
    with (folder / "manifest.csv").open("w", newline="") as file:
        csv.writer(file).writerow(["path", "label", "split"])
        for row in [*kept, *np.flatnonzero(splits == "val")]:
            np.save(folder / f"{row}.npy", np.asarray(images[row]["image"]).astype(source.manifest.dtype))
            csv.writer(file).writerow([f"{row}.npy", images.labels[row], splits[row]])
    out = folder / source.name
    return icvit.shards(folder / "manifest.csv", out, channels=source.channel_names, axes="CYX", overwrite=True).address


class Claims:
    """The runs of one seed."""

    def __init__(self, out, sets, few, many, overrides, seed):
        self.out, self.sets, self.few, self.many = out, sets, few, many
        self.seed, self.overrides = seed, overrides
        self.pool = [source.address for source in sets]

    def pretrain(self, name, data, *settings):
        run = self.out / f"{name}-{self.seed}"
        seconds = remembered(run, pretrained, [*settings, f"seed={self.seed}", *self.overrides], data)
        print(f"{run.name} took {seconds:.0f} CPU seconds.", flush=True)
        return run

    def alone(self, source):
        return self.pretrain(f"{source.name}-alone", source.address, f"steps={PRETRAINING_STEPS}")

    def on_all_channels(self, source):
        """As many steps and planes as on single channels, and so about as long."""
        images = max(2, round(PLANES_A_STEP / len(source.channel_names)))
        settings = f"steps={PRETRAINING_STEPS}", "channels.mode=all", f"batch_size={images}", f"group_size={images}"
        return self.pretrain(f"{source.name}-all", source.address, *settings)

    def finetune(self, name, weights, data, *settings):
        words = [*settings, f"seed={self.seed}", *self.overrides]
        return remembered(self.out / f"{name}-{self.seed}", finetuned, weights, words, data)

    def rows(self):
        """The comparison, the set, and the accuracy of either side."""
        pooled = self.pretrain("pooled", self.pool, f"steps={PRETRAINING_STEPS}")
        for source in self.sets:
            runs = pooled, self.alone(source), self.on_all_channels(source)
            together, alone, wide = (remembered(run, frozen, source.address) for run in runs)
            yield "Pooled sources, against one; frozen", source.name, together, alone
            yield "Single channels, against all; frozen", source.name, alone, wide
        starts = self.alone(self.few), self.on_all_channels(self.few)
        scores = (self.finetune(f"from-{start.name}", start, self.few.address) for start in starts)
        yield "Single channels, against all; finetuned", self.few.name, *scores
        default = self.pretrain("default", self.pool)
        for source in self.sets:
            data = remembered(self.out / f"{source.name}-few-labels", with_few_labels, source.address)
            starts = {"pretrained": default, "scratch": None}
            scores = (self.finetune(f"{source.name}-{name}", start, data, "dcvit") for name, start in starts.items())
            yield "Pretrained, against scratch; a tenth of the labels", source.name, *scores
        for source in (self.few, self.many):
            size = f"model.image_size={min(64, -(-typical_side([source], long=True) // 8) * 8)}"  # never enlarged
            kinds = "dcvit", "channelvit"
            scores = (self.finetune(f"{source.name}-{kind}", default, source.address, kind, size) for kind in kinds)
            yield "DC-ViT, against MC-ViT", f"{source.name}, {len(source.channel_names)} channels", *scores


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--few", required=True, metavar="SET")
    parser.add_argument("--many", required=True, metavar="SET")
    parser.add_argument("--out", type=Path, default=Path("runs/claims"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every run, as steps=2 to try it")
    given, table = parser.parse_args(words), defaultdict(list)
    sets = open_sources([given.shards]), *open_sources([given.few]), *open_sources([given.many])
    for seed in given.seeds:
        for comparison, name, *scores in Claims(given.out.resolve(), *sets, given.set, seed).rows():
            table[comparison, name].append(scores)
    print("| Comparison | Set | First | Second | Difference, by seed |\n|---|---|---|---|---|")
    for (comparison, name), scores in sorted(table.items()):
        first, second = 100 * np.array(scores).T
        differences = ", ".join(f"{difference:+.1f}" for difference in first - second)
        print(f"| {comparison} | {name} | {first.mean():.1f} | {second.mean():.1f} | {differences} |")


if __name__ == "__main__":
    main()
