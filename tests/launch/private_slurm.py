"""A real Slurm of two nodes on this host, on loopback only, with a config and a munge key of its own."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from cluster_support import free_port, wait_for

SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"
PROGRAMS = {name: shutil.which(name, path=SEARCH_PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")}
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1
PartitionName=main Nodes=n1,n2 Default=YES PriorityTier=1
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
"""


def missing_for_slurm():
    if not all(PROGRAMS.values()):
        return "Slurm is not installed (Debian: slurmctld slurmd slurm-client munge)"
    return None if os.geteuid() == 0 else "the private Slurm's daemons need root"


@dataclass
class Cluster:
    config: Path

    def __call__(self, *words, check=True):
        environment = os.environ | {"SLURM_CONF": str(self.config)}
        return subprocess.run(words, env=environment, capture_output=True, text=True, check=check).stdout.strip()

    def state(self, job):
        return self("squeue", "-h", "--states=all", "-o", "%T", "-j", job)

    def release(self, job):
        """Slurm holds a requeued job back for a while. Within the same second, its nodes would refuse the restart."""
        wait_for(lambda: self.state(job) == "PENDING", pause=0.2)
        self("scontrol", "update", f"job={job}", "StartTime=now+2")

    def ending(self, job):
        wait_for(lambda: self.state(job) not in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING"), pause=0.2)
        return self.state(job)


@contextmanager
def private_slurm():
    with tempfile.TemporaryDirectory(prefix="slurm") as name, ExitStack() as daemons:  # short: it holds sockets
        folder, user = Path(name), getpass.getuser()
        cluster, key, ports = Cluster(folder / "slurm.conf"), folder / "munge.key", [free_port() for _ in range(3)]
        cluster.config.write_text(CONFIG.format(host=socket.gethostname().split(".")[0], **locals()))
        folder.chmod(0o711)
        key.touch(0o600)
        key.write_bytes(os.urandom(128))

        def start(program, *words):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            environment = os.environ | {"SLURM_CONF": str(cluster.config)}
            process = daemons.enter_context(subprocess.Popen([PROGRAMS[program], *words], env=environment, **quiet))
            daemons.callback(process.terminate)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            (folder / f"spool-{node}").mkdir()
            start("slurmd", "-D", "-N", node)
        wait_for(lambda: cluster("sinfo", "-h", "-p", "main", "-o", "%t %D", check=False) == "idle 2", pause=0.2)
        try:
            yield cluster
        finally:
            cluster("scancel", f"--user={user}")
            wait_for(lambda: not cluster("squeue", "-h"), pause=0.2)
