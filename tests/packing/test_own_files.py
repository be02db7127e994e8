"""icvit replaces and deletes only what it wrote for the same job, and its cache keeps to a budget."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

import icvit
from icvit.commands.demo import demo_commands
from icvit.errors import UserError
from icvit.evaluation import chammi_files
from icvit.packing.sources import open_sources
from icvit.runs.run import Run


@pytest.fixture
def folder(save, monkeypatch):
    monkeypatch.setattr("icvit.packing.plan.SHARD_SAMPLES", 4)
    return {f"{number}.tif": save(f"set/{number}.tif") for number in range(8)}


def mine(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text('{"by": "me"}')
    return lambda: Path(path).read_text() == '{"by": "me"}'


def cached():
    return [path for path in Path("cache/shards").iterdir() if path.is_dir()]


@pytest.mark.parametrize("name", ["train-000001.tar", "test-000000.tar", "index/train-000000.parquet", "skipped.csv"])
def test_a_users_file_outlasts_every_way_of_packing(name, folder, save, pack, images):
    is_kept = mine(f"out/{name}")
    assert images(pack("set", "out", overwrite=True)).keys() == folder.keys()
    save("set/new.tif")
    assert len(images(pack("set", "out", append=True))) == len(images(pack("set", "out", overwrite=True))) == 9
    assert is_kept() and len(list(Path("out").glob("*.tar"))) == 3 + name.endswith(".tar")


def test_a_file_in_a_shards_place_is_kept_but_a_cut_shard_is_replaced(folder, pack, images):
    pack("set", "out")
    is_kept = mine("out/train-000001.tar")
    os.truncate("out/train-000000.tar", 700)
    os.truncate("out/manifest.json", 20)
    assert images(pack("set", "out", overwrite=True)).keys() == folder.keys()
    assert is_kept() and len(list(Path("out").glob("*.tar"))) == 3


@pytest.mark.parametrize("name", ["manifest.json", "skipped.csv"])
def test_a_users_file_whose_name_is_needed_is_refused(name, folder, pack):
    is_kept = mine(f"out/{name}")
    Path("set/bad.tif").touch()
    with pytest.raises(UserError, match="not written by icvit"):
        pack("set", "out", overwrite=True, skip_bad=True)
    assert is_kept()


def test_a_sheet_only_replaces_one_of_the_same_set(folder, pack):
    pack("set", "one"), pack("set", "two"), mine("figure.png")
    for path in ("one", Path("one").absolute()):
        icvit.inspect(path, sheet="sheet.png")
    for sheet in ("sheet.png", "figure.png"):
        with pytest.raises(UserError, match="not a sheet of these images"):
            icvit.inspect("two", sheet=sheet)


def test_a_report_only_replaces_one_on_the_same_runs():
    for name in ("one", "two"):
        shutil.copytree(ROOT / "tests/release/files/backbone", name, ignore=shutil.ignore_patterns("scores"))
    icvit.report("one", out="page.html")
    Path("old.html").write_text(Path("page.html").read_text().rpartition("</html>")[0] + "</html>\n")
    for page in ("page.html", "old.html"):
        with pytest.raises(UserError, match="report on other runs"):
            icvit.report("two", out=page)
        icvit.report("one", out=page)
    icvit.report("one", "two", out="page.html")


def test_the_demo_keeps_out_of_a_folder_with_its_name():
    is_kept = mine("demo/synthetic-cells/cell_0000.tif")
    with pytest.raises(UserError, match="not the demo's"):
        demo_commands("demo")
    assert is_kept()


@pytest.mark.parametrize("name", ["features.json", "knn_l2_full_results.csv"])
def test_chammis_files_do_not_replace_another_programs(name):
    is_kept = mine(f"out/{name}")
    with pytest.raises(UserError, match="holds other"):
        chammi_files.claim(Path("out"), {})
    if name.endswith(".csv"):
        with pytest.raises(UserError, match="holds other"):
            chammi_files.write_results(Path("out"), {}, "knn", "l2", claimed=False)
    assert is_kept()


def test_a_touched_file_leaves_one_copy_besides_those_in_use(folder, images):
    (in_use,) = open_sources("set")
    for time in range(1, 4):
        os.utime("set/0.tif", (time, time))
        open_sources("set")
        assert len(cached()) == 2
    assert images(in_use).keys() == folder.keys()


def test_the_cache_evicts_what_was_used_longest_ago(folder, monkeypatch):
    first = Path(open_sources("set")[0].address)
    size = sum(path.stat().st_size for path in first.rglob("*") if path.is_file())
    monkeypatch.setenv("ICVIT_CACHE_GB", str(2.5 * size / 1e9))
    is_kept = mine("cache/shards/notes/todo.txt")
    second = Path(open_sources(shutil.copytree("set", "second"))[0].address)
    os.utime(second, (1, 1))
    open_sources(shutil.copytree("set", "third"))
    assert first.exists() and not second.exists() and len(cached()) == 3 and is_kept()


def test_another_process_keeps_its_copy_until_it_is_killed(folder, monkeypatch):
    monkeypatch.setenv("ICVIT_CACHE_GB", "0")
    job = "from icvit.packing.sources import *; (s,) = open_sources('set'); print(s.address, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", job], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        theirs = Path(reader.stdout.readline().decode().strip())
        open_sources(shutil.copytree("set", "second"))
        assert json.loads((theirs / "manifest.json").read_text())["name"] == "set"
        reader.kill()
    open_sources(shutil.copytree("set", "third"))
    assert not theirs.exists() and len(cached()) == 1


def test_a_run_prunes_only_its_own_checkpoints():
    kept = [
        mine(f"run/checkpoints/{name}") for name in ("step-000000001-best.safetensors", ".tmp-notes", ".my.partial")
    ]
    for step in range(2, 6):
        Run(Path("run")).save_checkpoint(step, {}, {})
    assert all(is_kept() for is_kept in kept) and len(list(Path("run/checkpoints").iterdir())) == 5
