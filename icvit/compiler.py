"""Whether to compile, and the functions that are compiled."""

import functools
import inspect
import math
import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils._triton import has_triton

from icvit.console import say_once, speaks, stderr
from icvit.errors import require

# On a GPU, compiling takes about a minute and saves a share of every step; below this many FLOP it does not repay.
# On a CPU it was measured to gain nothing.
BREAK_EVEN = {"cpu": math.inf, "cuda": 1e16}
FORWARD_TOLERANCE = 0.1  # two passes in bf16 differ by a few percent

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_compiling: ContextVar[bool] = ContextVar("compiling", default=False)


def should_compile(setting: Literal["auto", "true", "false"], device: torch.device, flop: float) -> bool:
    """Whether to compile work of `flop` operations on this process."""
    if setting == "false" or (setting == "auto" and flop <= BREAK_EVEN[device.type]):
        return False
    if missing := _missing_tool(device):
        require(setting == "auto", f"compile=true needs {missing}. Install it, or use compile=auto.")
        say_once(f"Not compiling, as that needs {missing}. This job will be slower.")
    return not missing


def _missing_tool(device: torch.device) -> str | None:
    program = os.environ.get("CC", "gcc") if device.type == "cuda" else os.environ.get("CXX", "g++")
    if not shutil.which(program):
        return program
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Python.h, which is in the package python3-dev or python3-devel"
    return "Triton, for a GPU that it supports" if device.type == "cuda" and not has_triton() else None


def agrees_with_plain(work: Callable[[], dict[str, Tensor]]) -> bool:
    """Whether a forward pass can be compiled, and then gives the same within rounding. If not, the user is told."""
    expected = work()
    try:
        with compiling(True):
            outputs = work()
        for name, plain in expected.items():
            error = ((outputs[name].float() - plain).norm() / plain.float().norm()).item()
            if plain.any() and not error < FORWARD_TOLERANCE:
                raise ArithmeticError(f"its {name} differ by {error:.0%}")
    except Exception as error:
        warn_of_fallback("compiled model", error, "compile=false")
        return False
    return True


def warn_of_fallback(what: str, cause: object, setting: str) -> None:
    while isinstance(cause, Exception) and cause.__cause__:
        cause = cause.__cause__
    reason = str(cause).strip().partition("\n")[0][:300] or type(cause).__name__
    where = "" if speaks() else f" in process {os.environ['RANK']}"  # any one slows all the others
    stderr.print(f"Warning: the {what} failed{where} ({reason}). Going on without it, as with {setting}.")


@contextmanager
def compiling(enabled: bool) -> Iterator[None]:
    """Within this block, `compilable` functions run compiled, or do not."""
    token = _compiling.set(enabled)
    try:
        yield
    finally:
        _compiling.reset(token)


def is_enabled() -> bool:
    return not torch.compiler.is_compiling() and _compiling.get()


def compilable(**varying: tuple[int, ...]) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Marks a hot function. Compiling a block once, for all depths, takes far less time than a whole model.

    `varying` gives, by argument, the axes of its tensors whose sizes change. One compilation then serves all sizes.
    Keep einops out of such a function: its own state changes, and the function would be compiled again.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        names = list(inspect.signature(function).parameters)

        @functools.cache
        def compiled() -> Callable[Arguments, Result]:
            # A graph for each role, such as teacher or student and last block or not: more than the default allows.
            torch._dynamo.config.recompile_limit = 256
            return torch.compile(function, dynamic=False, fullgraph=True)

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if not is_enabled():
                return function(*args, **kwargs)
            for name, value in (*zip(names, args, strict=False), *kwargs.items()):
                for leaf in tree_leaves(value) if name in varying else ():
                    if isinstance(leaf, Tensor):
                        torch._dynamo.maybe_mark_dynamic(leaf, [axis for axis in varying[name] if axis < leaf.ndim])
            return compiled()(*args, **kwargs)

        return call

    return decorate
