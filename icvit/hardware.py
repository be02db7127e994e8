"""The device, its number format, its allocator and the compiler."""

import ctypes
import functools
import math
import os
import platform
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, ParamSpec, TypeVar

import psutil
import torch
from torch import Tensor
from torch.utils._triton import has_triton

from icvit.errors import require

Precision = Literal["auto", "bf16", "fp16", "fp32", "fp64"]
AttentionKernel = Literal["auto", "products", "sums", "fused", "xformers"]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}

# On a GPU, compiling takes about a minute and saves a share of every step; below this many FLOP it does not repay.
# On a CPU it was measured to gain nothing.
COMPILE_BREAK_EVEN = {"cpu": math.inf, "cuda": 1e16}

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def pick_device() -> torch.device:
    """This process's GPU, or the CPU where there is none. CUDA_VISIBLE_DEVICES= hides the GPUs."""
    if not torch.cuda.is_available():
        keep_freed_memory()
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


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


def widen(values: Tensor) -> Tensor:
    """At least float32: for softmaxes, norms and losses."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def matmul_dtype(values: Tensor) -> torch.dtype:
    """The dtype that a matrix product of `values` runs in."""
    device = values.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else values.dtype


def cpu_count() -> int:
    """The cores allotted to this process, which under Slurm are fewer than the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return int(psutil.Process().memory_info().rss)  # it never falls, after `keep_freed_memory`


def usable_memory(device: torch.device) -> int:
    """The bytes that this process holds on the device, and those that are free."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device) + torch.cuda.mem_get_info(device)[0]
    return int(psutil.Process().memory_info().rss + psutil.virtual_memory().available)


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
    return min(8, cpu_count() - 1) if device.type == "cuda" else cpu_count() // 16


def should_compile(setting: Literal["auto", "true", "false"], device: torch.device, flop: float) -> bool:
    """Whether to compile work of `flop` operations on this process."""
    compiler = os.environ.get("CC", "gcc") if device.type == "cuda" else os.environ.get("CXX", "g++")
    available = shutil.which(compiler) is not None
    if device.type == "cuda":
        available = available and has_triton()
    require(available or setting != "true", f"compile=true needs {compiler}, and Triton on a GPU. Use compile=auto.")
    return setting == "true" or (setting == "auto" and available and flop > COMPILE_BREAK_EVEN[device.type])


_compiling: ContextVar[Literal["fixed", "varying"] | None] = ContextVar("compiling", default=None)


@contextmanager
def compiling(enabled: bool, shapes_vary: bool = False) -> Iterator[None]:
    """Within this block, `compilable` functions run compiled, or do not."""
    token = _compiling.set(("varying" if shapes_vary else "fixed") if enabled else None)
    try:
        yield
    finally:
        _compiling.reset(token)


def compilable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Marks a hot function. Compiling a block once, for all depths, takes far less time than a whole model."""

    @functools.cache
    def compiled(shapes: str) -> Callable[Arguments, Result]:
        # One graph per role (teacher, student), crop size and count of kept paths: more than the default allows.
        torch._dynamo.config.recompile_limit = 256
        return torch.compile(function, dynamic=None if shapes == "varying" else False, fullgraph=True)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        shapes = None if torch.compiler.is_compiling() else _compiling.get()
        return (compiled(shapes) if shapes else function)(*args, **kwargs)

    return call
