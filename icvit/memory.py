"""How much memory this process has used, and how much it may."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow
import torch

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Controller -> its folder, the files with the limit and the use, and the statistic of memory that the system can take
# back. The empty controller is version 2.
CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file", "active_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file", "total_active_file"),
}


def peak(device: torch.device) -> int:
    """The most bytes that this process has held on the device, since `reset_peak`."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return int(psutil.Process().memory_info().rss)


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        return
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # see `man proc`


def held(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else int(psutil.Process().memory_info().rss)


def free(device: torch.device) -> int:
    """The bytes that this process may still take, within the limits of its container, Slurm job or shell."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return max(0, min([psutil.virtual_memory().available, *_cgroup_room(), *_ulimit_room()]))


def _cgroup_room() -> Iterator[int]:
    """In this process's group and in each one above it."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller in CGROUP_FILES:
            mount, limit, used, *reclaimable = CGROUP_FILES[controller]
            for place in (Path(group), *Path(group).parents):
                folder = CGROUPS / mount / place.relative_to("/")
                with suppress(OSError, ValueError):  # it is outside a container's view, or its limit is "max"
                    statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    cached = sum(int(statistics.get(name, 0)) for name in reclaimable)
                    yield int((folder / limit).read_text()) - int((folder / used).read_text()) + cached


def _ulimit_room() -> Iterator[int]:
    if sys.platform == "linux":
        pyarrow.allocate_buffer(1)  # its allocator reserves a gigabyte on first use, which these limits count
        process = psutil.Process()
        used = process.memory_info()
        for kind, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - size
