"""The device, its number formats and its cores."""

import ctypes
import functools
import math
import os
import platform
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

import joblib
import torch
from torch import Tensor

from icvit.errors import UserError, first_line

Precision = Literal["auto", "bf16", "fp16", "fp32", "fp64"]
AttentionKernel = Literal["auto", "products", "sums", "fused", "xformers"]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}

MAX_WORKERS = 16  # for one GPU


def pick_device() -> torch.device:
    """`find_device`, for a command or a training run, which may tune the whole process for it."""
    if (device := find_device()).type == "cpu":
        keep_freed_memory()
    return device


def find_device() -> torch.device:
    """This process's GPU, or the CPU where there is none. A GPU that torch cannot use is an error."""
    if problem := unusable_gpu():
        raise UserError(f"This job has a GPU, but {problem} To use the CPU, set CUDA_VISIBLE_DEVICES= (to nothing).")
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = _own_gpu()
    torch.cuda.set_device(device)
    return device


def _own_gpu() -> torch.device:
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())


def unusable_gpu() -> str | None:
    """Why torch cannot use the GPU that this process has. None if it can, or if there is none."""
    if not (torch.cuda.is_available() or _is_given_a_gpu()):
        return None
    return cuda_problem()


def cuda_problem() -> str | None:
    """Why torch can use no GPU, as a sentence with its remedy."""
    if not (torch.version.cuda or torch.version.hip):
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build."
    try:
        if not torch.cuda.is_available():
            torch.cuda.init()  # it raises the cause
        torch.ones(1, device=_own_gpu()).add_(1).item()  # a build may lack kernels for this GPU
    except (RuntimeError, AssertionError) as error:
        cause = first_line(error).partition(". ")[0]
        return (
            f"torch {torch.__version__} cannot use a GPU ({cause}). It needs a build that suits the GPU and its driver."
        )
    return None


def _is_given_a_gpu() -> bool:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return visible.strip() not in ("", "-1", "NoDevFiles")  # the last is Slurm's
    if "SLURM_JOB_ID" in os.environ:  # the node's GPUs may be other jobs'
        return any(os.environ.get(name) for name in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"))
    return any(Path("/dev").glob("nvidia[0-9]*"))


def keep_freed_memory() -> None:
    """Make glibc reuse freed blocks. By default each large tensor is mapped afresh, and pays a fault per page."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def pick_precision(precision: Precision, device: torch.device) -> Precision:
    """`auto` is bf16 where the hardware multiplies it natively, else fp16 on a GPU and fp32 on a CPU."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if cpu_has_bf16() else "fp32"


@functools.cache
def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def weight_dtype(precision: Precision) -> torch.dtype:
    return torch.promote_types(DTYPES[precision], torch.float32)


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    half = precision in ("bf16", "fp16")
    return torch.autocast(device.type, DTYPES[precision] if half else torch.bfloat16, enabled=half)


@contextmanager
def tf32(device: torch.device) -> Iterator[None]:
    """Within this block a GPU multiplies float32 matrices on its tensor cores. Scoring keeps every digit."""
    matmul = torch.backends.cuda.matmul
    with ExitStack() as stack:
        if device.type == "cuda":
            with suppress(RuntimeError):  # the user's program has chosen, through torch's newer switch
                stack.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
                matmul.allow_tf32 = True
        yield


def widen(values: Tensor) -> Tensor:
    """At least float32: for softmaxes, norms and losses."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def matmul_dtype(values: Tensor) -> torch.dtype:
    """The dtype that a matrix product of `values` runs in."""
    device = values.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else values.dtype


def cpu_count() -> int:
    """The cores allotted to this process, which under Slurm are fewer than the machine's."""
    return max(1, joblib.cpu_count() // local_processes())


def local_processes() -> int:
    """Those of a job that share this one's cores."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def matrix_rate(device: torch.device, precision: Precision) -> float:
    """The best FLOP/s that large matrix products reach here."""
    side = 8192 if device.type == "cuda" else 2048
    matrix, times = torch.randn(side, side, device=device).to(DTYPES[precision]), [math.inf]
    while len(times) <= 12 and sum(times[1:]) < 2:
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)


def describe(device: torch.device) -> str:
    cores = f"{cpu_count()} {platform.machine()} cores"
    return f"{torch.cuda.get_device_name(device)} and {cores}" if device.type == "cuda" else cores


def pick_workers(workers: int | None, device: torch.device) -> int:
    """Loader processes. On a CPU they compete with training for cores, so there are few or none."""
    if workers is not None:
        return workers
    return min(MAX_WORKERS, cpu_count() - 1) if device.type == "cuda" else cpu_count() // 16
