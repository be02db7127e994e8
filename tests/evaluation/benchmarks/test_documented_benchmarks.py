"""The commands of docs/benchmarks.md are run, and those of pretrain/, eval/ and shards/ are built."""

import re
from pathlib import Path

import downloads
import pytest
from support import BASICS, MICRO, MODEL, ROOT, commands_in

from icvit import config
from icvit.cli import program
from icvit.evaluation.config import EvalConfig
from icvit.methods.dino.config import PretrainConfig
from icvit.packing.benchmarks import FORMATS

SMALL = {"shards": ["--workers", "0"], "pretrain": MICRO, "finetune": [*MODEL, *BASICS], "eval": ["precision=fp32"]}
EXPERIMENTS = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("*/*.yaml") if path.parent.name in SMALL)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expected"), [("chammi", "CPS"), ("jumpcp", "4 (70)"), ("so2sat", "macro F1")])
def test_from_the_download_to_the_score(name, expected, tmp_path, monkeypatch, capsys):
    if name == "so2sat":
        pytest.importorskip("h5py")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```sh\n(.*?)\n```", (ROOT / "docs/benchmarks.md").read_text(), re.DOTALL)
    (commands,) = [commands_in(block) for block in blocks if f"--format {name}" in block]
    getattr(downloads, f"write_{name}")(Path(commands[0][1]))
    assert {words[0] for words in commands} == SMALL.keys()
    for words in commands:
        program.main([*words, *SMALL[words[0]]], standalone_mode=False)
    assert expected in capsys.readouterr().out
    assert all(list(run.glob("scores/*.json")) for run in Path("runs").iterdir())


def parse(name, *words):
    return program.commands[name].make_context(name, list(words)).params


@pytest.mark.parametrize("path", [path for path in EXPERIMENTS if not path.startswith("finetune")])
def test_every_experiment_builds(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    commands = commands_in(re.sub("(?m)^#", "", Path(path).read_text()))
    assert commands and Path(path).name in Path(path).with_name("README.md").read_text()
    for command in commands:
        settings = parse(*command)["settings"]
        assert path in settings
        config.load(PretrainConfig if path.startswith("pretrain") else EvalConfig, settings)


def test_the_packing_commands_cover_every_format():
    commands = re.findall(r"`icvit (shards [^`]+)`", (ROOT / "shards/README.md").read_text())
    assert {parse(*command.split())["format"] for command in commands} == {None, *FORMATS}
