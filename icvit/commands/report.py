"""`icvit report`: one self-contained HTML page about one run or several, or about a table of features."""

import html
import os
import re
from collections.abc import Sequence
from pathlib import Path

from icvit import hardware
from icvit.api.dataset import ShardDataset
from icvit.api.model import Model
from icvit.commands.inspect_run import inspect_run
from icvit.console import say
from icvit.data.shards import Source
from icvit.errors import UserError, require
from icvit.evaluation.results import saved_scores
from icvit.files import Addresses, address_digest, write_text
from icvit.inference.config import EmbedConfig, InputConfig
from icvit.inference.opening import open_weights
from icvit.packing.sources import open_leased, open_sources
from icvit.reporting.comparison import read_results
from icvit.reporting.figures import Figures, draw_figures
from icvit.reporting.page import SIGNATURE, Subject, render
from icvit.reporting.scores import illustrate
from icvit.runs.run import Run
from icvit.weights.store import Weights, load_weights

MAX_SOURCES = 6  # of a run's own that are pictured


def report(
    *runs: str | Path, out: str | Path, data: Addresses = (), size: int | None = None, pictures: int | None = None
) -> Path:
    """Write the page `out`. Its pictures are of `data`, or else of each run's own, at `size` pixels if given.

    A Parquet table in place of the runs gives the explorer, with a picture for up to `pictures` of its rows.
    """
    out = Path(out).expanduser()
    require(runs, "Name at least one run.")
    require(out.suffix.lower() in (".html", ".htm"), f"--out {out} must end in .html.")
    marks = [address_digest(run) for run in runs]
    if out.exists():
        _check_replaceable(out, marks, list(_named(runs)))
    if any(Path(run).suffix.lower() == ".parquet" for run in runs):
        from icvit.commands.explore import explorer_page  # slow to import

        require(len(runs) == 1, "A table of features has a page of its own. Name it alone.")
        require(size is None, "--size is for a model's input, and a table has no model. Leave it out.")
        page = f"{SIGNATURE}\n{explorer_page(Path(runs[0]).expanduser(), data, pictures)}\n"
    else:
        require(pictures is None, "--pictures is for a table of features. Leave it out.")
        page = _runs_page(runs, open_sources(data), size)
    write_text(out, f"{page}<!-- of {' '.join(marks)} -->\n")
    say(f"Wrote {out}")
    return out


def _runs_page(runs: Sequence[str | Path], sources: Sequence[Source], size: int | None) -> str:
    scores = [run for run in runs if Path(run).suffix.lower() == ".json"]
    weights = _named([run for run in runs if run not in scores])
    subjects = [_subject(name, address, sources, size) for name, address in weights.items()]
    for subject in subjects:
        for note in subject.notes:
            say(f"{subject.name}: {note}")
    return render(subjects, [read_results(Path(file).expanduser()) for file in scores])


def _check_replaceable(out: Path, marks: list[str], names: list[str]) -> None:
    """A page only takes the place of one about the same runs, or some of them."""
    page = out.read_text(encoding="utf-8", errors="replace") if out.is_file() else ""
    require(page.startswith(SIGNATURE), f"{out} exists and icvit did not write it. Choose another --out.")
    if earlier := re.search(r"<!-- of ([0-9a-f ]+) -->\s*$", page):
        same = set(earlier[1].split()) <= set(marks)
    else:  # the first release left only the runs' names, in the title
        title = re.search("<title>(.*?)</title>", page, re.DOTALL)
        same = title is not None and html.unescape(title[1]) == f"icvit: {', '.join(names)}"
    require(same, f"{out} is a report on other runs. Choose another --out, or delete it.")


def _named(runs: Sequence[str | Path]) -> dict[str, str]:
    """By the last part of their paths, where that tells them apart."""
    addresses = list(dict.fromkeys(map(str, runs)))
    short = [Path(os.path.abspath(address)).name for address in addresses]  # noqa: PTH100 (links keep their names)
    return dict(zip(short if len(set(short)) == len(short) else addresses, addresses, strict=True))


def _subject(name: str, address: str, sources: Sequence[Source], size: int | None) -> Subject:
    subject, run = Subject(name), Run(Path(address).expanduser())
    if run.exists():
        state = inspect_run(run.folder)
        subject.data, subject.steps, subject.metrics = state["data"], state["steps"], run.metrics()
        if not run.checkpoints():
            return subject
    weights = load_weights(address)
    vit = weights.description.backbone
    vit.grid(size or vit.image_size, "--size")
    kind = weights.description.kind().partition(" ")[2]
    subject.model = f"{kind}: {vit.width} wide, {vit.depth} deep, {vit.patch_size} px patches"
    subject.data = [source.name for source in weights.description.sources]
    subject.scores = [illustrate(saved) for saved in saved_scores(weights)]
    for source in sources or _own_sources(run, subject.notes):
        try:
            subject.figures.append(_figures(weights, source, size))
        except UserError as error:  # one source that does not fit one model should not cost the whole page
            subject.notes.append(f"No pictures of {source.name}. {error}")
    return subject


def _own_sources(run: Run, notes: list[str]) -> list[Source]:
    """Those that still lie where the run found them. `notes` is told of the others."""
    record = run.record() if run.exists() else {}
    if "addresses" not in record:
        notes.append("No pictures, as the place of its images is not recorded. Give some with --data.")
        return []
    if len(record["addresses"]) > MAX_SOURCES:
        notes.append(f"Only its first {MAX_SOURCES} sources are pictured. Choose others with --data.")
    sources = []
    for (name, _), address in list(zip(record["data"], record["addresses"], strict=True))[:MAX_SOURCES]:
        try:
            sources.append(open_leased(address))
            sources[-1].name = name
        except UserError:
            notes.append(f"No pictures of {name}, whose shards have moved or cannot be read. Give them with --data.")
    return sources


def _figures(weights: Weights, source: Source, size: int | None) -> Figures:
    say(f"Looking at {source.name} with {weights.address}")
    device, config = hardware.find_device(), EmbedConfig(InputConfig(size), precision="fp32")
    encoder = open_weights(weights, source, None, config, device, self_contained=True)
    return draw_figures(Model(encoder), ShardDataset(source))
