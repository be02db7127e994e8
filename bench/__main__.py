"""icvit beside its peers, at equal work and precision (Linux). It runs on a GPU where there is one.

    python -m bench [NAME ...] [--json] [--out DIR]

Ratios are to the fastest peer in the same table. The first run installs lightly into bench/.venv-peer.
"""

import argparse
import json
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from bench import (
    attention,
    counting,
    embedding,
    finetuning,
    harness,
    loading,
    mapping,
    packing,
    pretraining,
    profiling,
    reading,
    scoring,
    screens,
)
from icvit import hardware
from icvit.console import hushed
from icvit.files import write_text

MODULES = (
    pretraining,
    finetuning,
    embedding,
    mapping,
    profiling,
    counting,
    attention,
    loading,
    scoring,
    packing,
    reading,
    screens,
)
BENCHMARKS = {name: function for module in MODULES for name, function in module.BENCHMARKS.items()}


def table(result):
    columns = list(dict.fromkeys(column for row in result.rows.values() for column in row))
    caption = result.target and f"Target: {result.target}"
    shown = Table("", *(column.replace("_", " ") for column in columns), title=result.title, caption=caption)
    for name, row in result.rows.items():
        shown.add_row(name, *(f"{float(f'{row[key]:.3g}'):g}" if key in row else "" for key in columns))
    return shown


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(BENCHMARKS)}")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--out", type=Path, metavar="DIR", help="write NAME.json there as each one ends")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"{', '.join(unknown)} is none of {', '.join(BENCHMARKS)}")
    setup = f"{hardware.describe(harness.DEVICE)}, {harness.PRECISION}, torch {torch.__version__}"
    console, results = Console(width=140, stderr=arguments.json), {}
    console.print(setup)
    for name in arguments.names or BENCHMARKS:
        with tempfile.TemporaryDirectory() as folder, hushed():
            results[name] = BENCHMARKS[name](Path(folder))
        console.print(table(results[name]))
        if arguments.out:
            write_text(arguments.out / f"{name}.json", json.dumps({"setup": setup, **asdict(results[name])}, indent=1))
    if arguments.json:
        print(json.dumps({"setup": setup, "results": {name: asdict(result) for name, result in results.items()}}))


if __name__ == "__main__":
    main()
