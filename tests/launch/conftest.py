import os
import subprocess
from contextlib import suppress

import psutil
import pytest
from cluster_support import PRETRAIN
from private_slurm import missing_for_slurm, private_slurm
from support import command

from icvit.commands.train import pretrain


@pytest.fixture(scope="session", autouse=True)
def loopback_only():
    with pytest.MonkeyPatch.context() as patch:
        if "lo" in psutil.net_if_addrs():
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield


@pytest.fixture(scope="module")
def slurm():
    """Two nodes on this host. While it lasts, Slurm's commands reach it and no other cluster."""
    if reason := missing_for_slurm():
        pytest.skip(reason)
    with private_slurm() as cluster, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "SRUN_"))]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(cluster.config))
        yield cluster


@pytest.fixture(scope="session")
def unbroken(data, tmp_path_factory):
    """With checkpoints at steps 70 and 80."""
    return pretrain(*PRETRAIN, "checkpoint_every=70", data=data, out=tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def start():
    """Starts the real program in a process group of its own. Whatever is left of it ends with the test."""
    started = []

    def start(*words, processes=1, **options):
        options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True} | options
        started.append(psutil.Popen(command(*words, processes=processes), **options))
        return started[-1]

    yield start
    for process in started:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
