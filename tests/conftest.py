import os
import shutil

# Many small tensors: one thread is as fast as several, and stays so on a busy machine. Child processes inherit it.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Most tests compare with the CPU's results, and NCCL would refuse their two processes on one GPU.
if not (os.environ.get("ICVIT_TEST_GPU") or os.environ.get("ICVIT_PRETEND_GPU")):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch
from support import MICRO, pack_stripes

from icvit.commands.train import pretrain


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ICVIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """Three sources that differ in channel count, dtype and size."""
    folder = tmp_path_factory.mktemp("sources")
    return [
        pack_stripes(folder / "cells", ["dna", "actin", "er"], "uint16", (20, 24)),
        pack_stripes(folder / "radar", ["vv", "vh"], "float32", (16, 16), count=20, seed=1),
        pack_stripes(folder / "bands", [f"B{band}" for band in range(13)], "uint8", (28, 18), count=30, seed=2),
    ]


@pytest.fixture(scope="session")
def data(sources):
    return [source.address for source in sources]


@pytest.fixture(scope="session")
def pretrained(data, tmp_path_factory):
    """A short run on all three sources."""
    return pretrain(*MICRO, data=data, out=tmp_path_factory.mktemp("runs") / "pretrained")


@pytest.fixture
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
