"""Rerun the study, and write the tables and the plot of docs/small-sets.md.

    python -m eval.study A/manifest.csv B/manifest.csv ... [--aside C/manifest.csv] [--out runs/study]

Each set needs labels and a test split. The same command again resumes.
"""

import argparse
import re
from collections import defaultdict
from pathlib import Path
from statistics import mean

import torch
from joblib import Parallel, delayed

from eval.study import measure, page, plan
from icvit import hardware
from icvit.console import say
from icvit.packing.sources import open_sources


class Study:
    def __init__(self, out, scored, aside, jobs, overrides):
        self.out, self.overrides = out, overrides
        self.names = {source.address: source.name for source in scored}
        self.scored, self.pooled = list(self.names), [source.address for source in scored + aside]
        self.parallel = Parallel(jobs, batch_size=1)  # it shares the cores out among its processes
        self.results = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))  # table, row, column, set

    def folder(self, *names):
        return self.out / re.sub(r"[^\w.=]+", "-", " ".join(names))

    def run(self, tasks):
        """Each task is (table, row, run folder, function, arguments...)."""
        answers = self.parallel(delayed(measure.remembered)(*task[2:]) for task in tasks)
        for (table, row, *_), answer in zip(tasks, answers, strict=True):
            for column, values in answer.items():
                self.results[table][row][column] |= values

    def pretrain(self):
        encoders = plan.ENCODERS | (plan.GPU_ENCODERS if torch.cuda.is_available() else {})
        short = [*plan.ENCODERS[plan.BASELINE][1], *self.overrides]
        tasks = [  # the longest first
            ("frozen", name, self.folder(name), measure.encoder, start, words + self.overrides, *[self.pooled] * 2)
            for name, (start, words) in reversed(encoders.items())
        ]
        tasks += [
            ("frozen", plan.ALONE, self.folder("alone", self.names[data]), measure.encoder, None, short, [data], [data])
            for data in self.scored
        ]
        tasks += [
            ("trials", f"`{change}`", self.folder(change), measure.trial, [*short, change], self.pooled, self.scored)
            for change in plan.TRIALS
        ]
        self.run(tasks)
        self.run([("trials", "None", self.folder(plan.BASELINE), measure.cross_validate, [], self.scored)])
        for name, words in plan.FEATURES.items():  # one at a time, as they share a file
            self.run([("features", name, self.folder(plan.DEFAULT), measure.cross_validate, words, self.scored)])

    def finetunings(self, table, row, start, words):
        weights, size = (self.folder(start), []) if start else (None, ["tiny"])
        settings = [*size, *words, *self.overrides]
        return [
            (table, row, self.folder(row, self.names[data]), measure.classifier, weights, settings, data)
            for data in self.scored
        ]

    def finetune(self):
        """Every choice is made by the mean validation score."""
        first, *others = plan.ARCHITECTURES
        tried = {}

        def short(architecture, start, rate):
            row = f"{architecture}, {'pretrained' if start else 'scratch'}, rate {rate:g}"
            tried[row] = start, rate, [*plan.ARCHITECTURES[architecture], f"optimizer.lr={rate}"]
            return self.finetunings("finetuned", row, start, [*tried[row][2], *plan.SHORT_FINETUNING])

        def best_pretrained():
            rows = [row for row in tried if tried[row][0]]
            return max(rows, key=lambda row: mean(self.results["finetuned"][row]["val"].values()))

        self.run([task for start in (None, plan.DEFAULT) for rate in plan.RATES for task in short(first, start, rate)])
        rate = tried[best_pretrained()][1]
        self.run([task for architecture in others for task in short(architecture, plan.DEFAULT, rate)])
        chosen = best_pretrained()
        self.run(self.finetunings("final", f"{chosen}, long", plan.DEFAULT, [*tried[chosen][2], *plan.LONG_FINETUNING]))


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="+", metavar="D")
    parser.add_argument("--aside", nargs="+", default=[], help="pooled, but in no mean and not finetuned on")
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    parser.add_argument("--page", type=Path, default=Path(__file__).parents[2] / "docs" / "small-sets.md")
    parser.add_argument("--jobs", type=int, default=1 if torch.cuda.is_available() else hardware.cpu_count())
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every run, as steps=2 to try it")
    arguments = parser.parse_args(words)
    scored, aside = open_sources(arguments.sets), open_sources(arguments.aside) if arguments.aside else []
    study = Study(arguments.out.resolve(), scored, aside, arguments.jobs, arguments.set)
    study.pretrain()
    study.finetune()
    page.write(arguments.page, study.results, *([source.name for source in sets] for sets in (scored, aside)))
    say(f"Wrote {arguments.page}")


if __name__ == "__main__":
    main()
