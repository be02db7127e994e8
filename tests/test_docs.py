"""Runs the commands and code of the README and the manual: each page in a scratch folder, from top to bottom.

Every icvit command is parsed by the real program, and its config is built as it is written. Then it runs with a micro
model, and whatever data or weights it names and the page has not made are made up. What needs a cluster, a download or
special files is not run, and neither is a block below the line `<!-- not run: the reason -->`. A YAML block whose first
line is `# name.yaml` is saved as that file.
"""

import contextlib
import csv
import re
import runpy
import shutil
import subprocess
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tifffile
from support import BASICS, COMMAND, MICRO, MODEL, ROOT, commands_in

import icvit
from icvit import config as configs
from icvit.cli import program
from icvit.evaluation.config import EvalConfig
from icvit.inference.config import EmbedConfig
from icvit.launch.site import load_site
from icvit.methods.choice import choose_method
from icvit.methods.dino.config import PretrainConfig
from icvit.methods.distill.config import DistillConfig
from icvit.methods.multiview.config import MultiViewConfig
from icvit.methods.supervised.config import FinetuneConfig

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STAGE_FOLDERS = ("shards", "pretrain", "finetune", "eval", "launch")
BLOCK = re.compile(r"(<!-- not run: .+? -->\s*)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

SCHEMAS = {"pretrain": PretrainConfig, "finetune": FinetuneConfig, "embed": EmbedConfig, "eval": EvalConfig}
TRAINING = ["steps=2", "accumulate=1", "group_size=null", "sinks=[]", "parallel=ddp"]
SMALL = {
    PretrainConfig: [*MICRO, *TRAINING],
    MultiViewConfig: [*MODEL, *BASICS, *TRAINING],
    DistillConfig: [*MODEL, *BASICS, *TRAINING],
    FinetuneConfig: [*MODEL, *BASICS, *TRAINING, "encoder.layers=null"],
    EmbedConfig: ["input.size=16", "features.blocks=1", "compile=false"],
    EvalConfig: ["input.size=16", "features.blocks=1", "compile=false", "linear.steps=5"],
}
PLAIN_PACKING = {"--out", "--name", "--seed", "--overwrite", "--workers"}
ELSEWHERE = re.compile(r"^hf:|://|^[/~]|\.\./|\.(pth|pt|ckpt|bin|safetensors)$")  # a download, or the reader's own file


class Page:
    def __init__(self, text):
        self.variables = {}
        self.channels = channels_named_in(text)

    def block(self, language, code, runs):
        if language == "python":
            self.python(code, runs)
        elif language == "yaml" and (named := re.match(r"# ([\w/-]+\.yaml)", code)):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(code)
        elif language in ("sh", "bash", ""):
            if language:
                subprocess.run(["bash", "-n"], input=code, text=True, check=True)
            for script in re.findall(r"\b(?:bench|tests|docs)/[\w/]+\.py", code):
                assert (ROOT / script).is_file(), f"{script} does not exist"
            for words in commands_in(code):
                self.command(words, runs)

    def python(self, code, runs):
        compiled = compile(code, "<page>", "exec")
        if runs:
            for kind, name in re.findall(r'(?<!out=)"(data|runs|exports)/([\w-]+)', code):
                (self.make_data if kind == "data" else self.make_weights)(Path(kind, name))
            with shrunk():
                exec(compiled, self.variables)

    def command(self, words, runs):
        print("icvit", *words)  # shown if it fails
        if "--help" in words:
            assert words[0] in program.commands
            return
        name, arguments = parse(words)
        if not runs or not can_run(name, words):
            return
        if name == "shards":
            self.make_images(Path(arguments["source"]))
        for address in as_list(arguments.get("data")):
            self.make_data(Path(address))
        for address in [*as_list(arguments.get("weights")), *arguments.get("runs", ())]:
            self.make_weights(Path(address), finetuned=arguments.get("protocol") == "accuracy")
        if name == "inspect":
            path = Path(arguments["path"])
            (self.make_weights if path.parts[0] in ("runs", "exports") else self.make_data)(path)
        with shrunk():
            program.main([*words, *(["--size=8"] if arguments.get("size") else [])], "icvit", standalone_mode=False)

    def make_images(self, source):
        """A manifest of 60 labelled TIFFs in 15 groups: the file `source`, or manifest.csv in that folder."""
        if source.exists():
            return
        manifest = source if source.suffix == ".csv" else source / "manifest.csv"
        (folder := manifest.with_name(f"{manifest.stem}-images")).mkdir(parents=True)
        rng = np.random.default_rng(zlib.crc32(bytes(source)))
        rows = [["path", "label", "split", "channels", "plate", "well", "Metadata_Plate", "Metadata_Well", "site"]]
        for n in range(60):
            image = rng.integers(0, 1000 + 1000 * (n % 2), (len(self.channels), 16, 16), dtype=np.uint16)
            tifffile.imwrite(folder / f"{n}.tif", image, imagej=True, metadata={"axes": "CYX"})
            split = ("train", "train", "train", "val", "test")[n // 4 % 5]
            rows.append([f"{folder.name}/{n}.tif", "ab"[n % 2], split, ";".join(self.channels), *[n // 4] * 4, n % 3])
        with manifest.open("w", newline="") as file:
            csv.writer(file).writerows(rows)

    def make_data(self, path):
        if path.suffix == ".csv":
            self.make_images(path)
        elif not path.exists():
            self.make_images(images := Path("made-up", "images", path))
            icvit.shards(images, path, workers=1)

    def make_weights(self, path, finetuned=False):
        if not path.exists() and str(path) not in ("intensity", "random"):
            self.make_data(data := Path("made-up", "cells"))
            with shrunk():
                (icvit.finetune if finetuned else icvit.pretrain)(data=[data], out=path)


def channels_named_in(text):
    """By the page's commands or their presets. Three are made up, if there are fewer."""
    lists = re.findall(r"(?:--channels | (?:partial|channels)=\[?)([\w,]+)(?![\w.=])", text)
    names = [name for listed in lists for name in listed.split(",") if name]
    for preset in sorted(
        {word for line in COMMAND.findall(text) for word in line.split()} & set(configs.preset_names())
    ):
        with contextlib.suppress(icvit.UserError):  # a preset for training alone
            config = configs.load(EvalConfig, [preset])
            names += config.channels + config.partial
    unique = list(dict.fromkeys([*names, "dna", "actin", "er"]))
    return unique[: max(3, len(set(names)))]


def parse(words):
    """The command's name and arguments. Raises if the program or the config would refuse them."""
    name, *rest = words
    assert name in program.commands, f"icvit has no command {name}"
    arguments = program.commands[name].make_context(name, rest).params
    if name == "launch":
        load_site(Path(arguments["site"]), arguments["changes"])
        swept = [f"--{text}" for text in arguments["sweep"] if text.startswith(("weights=", "data="))]
        parse([*arguments["words"], *swept])
    elif name in SCHEMAS:
        settings = [word for word in arguments["settings"] if "$" not in word]
        method = name == "pretrain" and choose_method(name, settings, "nowhere", bool(arguments["weights"]))
        configs.load(method.schema if method else SCHEMAS[name], settings)
    return name, arguments


def can_run(name, words):
    """The demo, `launch` and CHAMMI have tests of their own, as have the options of packing."""
    if name in ("demo", "launch") or words[:2] == ["eval", "chammi"]:
        return False
    if name == "shards" and not {word for word in words if word.startswith("--")} <= PLAIN_PACKING:
        return False
    return not any(ELSEWHERE.search(word) or "$" in word or "*" in word for word in words)


def as_list(value):
    return [value] if isinstance(value, str) else list(value or ())


def shrunk():
    """Within it, every config ends in the settings that make it small."""
    gather = configs.gather
    return mock.patch.object(configs, "gather", lambda schema, words: gather(schema, [*words, *SMALL.get(schema, ())]))


def follow(text):
    page = Page(text)
    for excuse, language, code in BLOCK.findall(text):
        page.block(language, code, runs=not excuse)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    for folder in STAGE_FOLDERS:
        if (ROOT / folder).is_dir():
            shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_works_as_written(page, scratch):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!\w+:)([^)#]+)", BLOCK.sub("", text)):
        assert (page.parent / target).exists(), f"the link to {target} is broken"
    follow(text)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("sh\ntorchrun -m icvit pretrain --data s3://a --out b \\\n  stpes=3", "no setting 'stpes'"),
        ("sh\nicvit export runs/a --fromat timm", "No such option"),
        ("sh\nicvit embed --weights runs/a --data data/a --out a.csv", r"must end in \.parquet"),
        ("python\nimport icvit\nicvit.lode('runs/a')", "attribute lode"),
    ],
)
def test_a_wrong_page_fails(block, message, scratch):
    with pytest.raises(Exception, match=message):
        follow(f"```{block}\n```\n")


@pytest.mark.slow
def test_the_config_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "write_config.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run: python docs/write_config.py"
    assert not re.findall(r"^\| (`\S+`) .*\|  \|$", script["page"](), re.MULTILINE), "comment on these fields"


@pytest.mark.parametrize("name", program.commands)
def test_every_help_has_an_example(name):
    assert re.search(rf"Examples?:\s+icvit {name}", program.commands[name].help)
