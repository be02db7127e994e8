"""What torch asks of the CUDA driver, answered for an H100 that is not there."""

import atexit
import contextlib
import ctypes
import types
from unittest import mock

import torch
import torch._dynamo  # it lists torch's functions on import, so that comes before any patch

GPU = torch.device("cuda", 0)
H100 = types.SimpleNamespace(
    name="simulated H100",
    gcnArchName="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    warp_size=32,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)

_HAS_CONTEXT = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda hooks, index: True)
_METHODS = (ctypes.c_void_p * 96)()


def returning(value):
    return lambda *arguments, **keywords: value


class _Idle:
    """A stream or an event. All work is done by the time that it is launched."""

    __init__ = wait_stream = record = synchronize = returning(None)


def is_free(operation):
    """Whether it launches no kernel."""
    names = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "device", "_record_function", "detach", "sym_", "is_")
    return operation.is_view or torch.Tag.inplace_view in operation.tags or operation.__name__.startswith(names)


def _allow_backward():
    """The autograd engine calls CUDAHooks::hasPrimaryContext, which needs a driver. It is slot 4 of the vtable."""
    torch._C._ensureCUDADeviceGuardSet()
    hooks = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    ctypes.memmove(_METHODS, hooks()[0], ctypes.sizeof(_METHODS))
    _METHODS[4] = ctypes.cast(_HAS_CONTEXT, ctypes.c_void_p)
    atexit.register(hooks().__setitem__, 0, hooks()[0])
    hooks()[0] = ctypes.addressof(_METHODS)


@contextlib.contextmanager
def without_driver():
    _allow_backward()
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_properties": H100,
        "get_rng_state": torch.get_rng_state(),
        "mem_get_info": (H100.total_memory, H100.total_memory),
        **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0),
        **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated"], 0),
        **dict.fromkeys(["_lazy_init", "set_device", "set_rng_state", "synchronize"]),
        **dict.fromkeys(["empty_cache", "reset_peak_memory_stats", "graph_pool_handle"]),
        "current_stream": _Idle(),
        "stream": contextlib.nullcontext(),
    }
    with (
        mock.patch.multiple(torch.cuda, **{name: returning(value) for name, value in answers.items()}),
        mock.patch.multiple(torch.cuda, Stream=_Idle, Event=_Idle),
        mock.patch.object(torch.accelerator, "is_available", returning(False)),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield
