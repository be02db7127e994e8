"""GPUs that cannot be used, tools that are missing, and memory that is short."""

import os
import sys
import sysconfig

import numpy as np
import pytest
import torch
from support import MICRO, assert_same_tensors, final_tensors

from icvit import compiler, hardware, memory
from icvit.commands.train import pretrain
from icvit.errors import UserError
from icvit.training.trainer import Trainer

CPU, GPU = torch.device("cpu"), torch.device("cuda")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.mark.parametrize("variables", [{"CUDA_VISIBLE_DEVICES": "0"}, {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0"}])
def test_a_job_whose_gpu_torch_cannot_use_stops(data, tmp_path, monkeypatch, variables):
    def old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for version, cause in (("13.0", "driver on your system is too old"), (None, "built without CUDA")):
        monkeypatch.setattr(torch.version, "cuda", version)
        with pytest.raises(UserError, match=f"{cause}.*CUDA_VISIBLE_DEVICES="):
            pretrain(*MICRO, data=data, out=tmp_path / "run")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.pick_device() == CPU


def test_the_processes_of_tests_see_no_gpu():
    """Or two of them would share one, which NCCL refuses."""
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""


def test_compiling_needs_pythons_header(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(compiler, "has_triton", lambda: True)
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: tmp_path)
    assert not compiler.should_compile("auto", GPU, 1e20) and "Python.h" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"needs Python\.h"):
        compiler.should_compile("true", GPU, 1)
    (tmp_path / "Python.h").touch()
    assert compiler.should_compile("auto", GPU, 1e20)


@on_linux
def test_peak_memory_holds_a_past_peak_until_it_is_reset():
    memory.reset_peak(CPU)
    before = memory.peak(CPU)
    np.ones(400_000_000, np.uint8)
    assert memory.peak(CPU) > before + 3e8
    memory.reset_peak(CPU)
    assert memory.peak(CPU) < before + 1e8


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/slurm/job/step", "slurm", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/slurm/job/step",
            "memory/slurm",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_free_memory_heeds_the_limit_of_a_cgroup_above(tmp_path, monkeypatch, line, folder, names):
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    for group, limit in (("job", "300000000"), ("job/step", "max")):
        place = tmp_path / folder / group
        place.mkdir(parents=True)
        (place / names[0]).write_text(f"{limit}\n")
        (place / names[1]).write_text("250000000\n")
        (place / "memory.stat").write_text(f"anon 1\n{names[2]} 20000000\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    assert memory.free(CPU) == 70_000_000


def test_a_run_accumulates_to_fit_and_learns_the_same(data, tmp_path, monkeypatch, capsys):
    settings = [*MICRO, "precision=fp64", "batch_size=32", "group_size=4", "steps=2", "eval_every=0"]
    roomy = pretrain(*settings, data=data, out=tmp_path / "roomy")
    assert "To fit" not in capsys.readouterr().err
    monkeypatch.setattr("icvit.training.footprint.WORKSPACE", {"cpu": 0})
    for room, choice in ((6e6, "accumulate=8 recompute=false"), (2.9e6, "accumulate=8 recompute=true")):
        monkeypatch.setattr(memory, "free", lambda device, room=room: int(room))
        tight = pretrain(*settings, data=data, out=tmp_path / str(room))
        assert choice in capsys.readouterr().err
        assert_same_tensors(final_tensors(tight), final_tensors(roomy), 1e-9)
    monkeypatch.setattr(memory, "free", lambda device: 2_000_000)
    pretrain(*(setting for setting in settings if "group_size" not in setting), data=data, out=tmp_path / "groups")
    assert "accumulate=16 recompute=true group_size=2" in capsys.readouterr().err
    monkeypatch.setattr(memory, "free", lambda device: 1000)
    with pytest.raises(UserError, match=r"A step needs about.*Ask for more memory"):
        pretrain(*settings, data=data, out=tmp_path / "too small")


def test_a_shortage_is_explained_and_a_run_that_saved_nothing_can_start_differently(data, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"run out of memory.*accumulate"):
        patch.setattr(Trainer, "__call__", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        pretrain(*MICRO, data=data, out=tmp_path)
    pretrain(*MICRO, "batch_size=4", data=data, out=tmp_path)
    with pytest.raises(UserError, match="batch_size: 4 -> 8"):
        pretrain(*MICRO, data=data, out=tmp_path)


def test_a_fallback_in_any_process_is_told(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "3")
    compiler.warn_of_fallback("CUDA graph", "no memory", "cuda_graph=false")
    assert "the CUDA graph failed in process 3 (no memory)" in capsys.readouterr().err
