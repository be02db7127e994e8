"""A pretend GPU: tensors that say `cuda`, obey CUDA's rules, and compute real values on the CPU.

A captured graph is a list of operations on fixed memory, which a replay repeats without any of the program's Python.
Triton's interpreter runs the kernels. `torch.compile` does nothing: compiler.py covers it.
"""

import contextlib
import os
import threading
from collections import Counter
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.data import DataLoader
from triton.runtime.interpreter import GridExecutor

from bench.simulation.driver import GPU, is_free, returning, without_driver

aten, CPU = torch.ops.aten, torch.device("cpu")
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

counts = Counter()  # of the host's `launches` and `waits`, of graphs' `captures` and `replays`, and of `triton` kernels
_thread = threading.local()


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        geometry = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(cls, host.shape, dtype=host.dtype, device=GPU, **geometry)
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})

    def __deepcopy__(self, memo):
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        twin._is_param = getattr(self, "_is_param", False)
        return twin

    def record_stream(self, stream):
        pass

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnGpu({self.host})"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)


class _Factories(TorchDispatchMode):
    """Sees the operations that make a tensor on the GPU from none."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def capture_begin(self, pool=None, capture_error_mode=None):
        self.kernels, self.overwritten, self.own = [], [], set()
        _thread.graph = self
        counts["captures"] += 1

    def capture_end(self):
        """A real capture runs nothing, so what this one wrote to older tensors is undone."""
        _thread.graph = None
        for tensor, values in reversed(self.overwritten):
            tensor.data.copy_(values)
        self.overwritten = []

    def add(self, kernel, arguments, written):
        self.overwritten += [(each, each.clone()) for each in _aliases(written) if _memory(each) not in self.own]
        arguments = _aliases(arguments)
        result = kernel(*arguments[0], **arguments[1])
        made = [] if written else _tensors(result)
        self.own.update(map(_memory, made))
        self.kernels.append((kernel, arguments, _aliases(made)))
        return result

    def replay(self):
        counts.update(["launches", "replays"])
        with torch._C._DisableTorchDispatch(), torch._C._DisableAutocast(), torch.no_grad():
            for kernel, (args, kwargs), made in self.kernels:
                for old, new in zip(made, _tensors(kernel(*args, **kwargs)), strict=False):
                    old.copy_(new)


def _capturing():
    return getattr(_thread, "graph", None)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _aliases(tree):
    """The same memory, whatever later becomes of the tensors' shapes."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, tree)


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


def _on_host(tree):
    """A kernel takes the value of a scalar in host memory, and not its address."""

    def unwrap(tensor):
        return tensor.host if isinstance(tensor, OnGpu) else tensor.clone() if _capturing() else tensor

    return tree_map_only(torch.Tensor, unwrap, tree)


def _wait(cause):
    if _capturing():
        raise RuntimeError(f"{cause} is not permitted during a capture")
    counts["waits"] += 1


def _launch(kernel, args, kwargs, written):
    if graph := _capturing():
        return graph.add(kernel, (args, kwargs), written)
    counts["launches"] += 1
    return kernel(*args, **kwargs)


def _check_rules(operation, args, kwargs, on_gpu, on_host, to_gpu):
    if operation.namespace == "c10d":
        assert not _capturing(), "A collective was captured."
    elif operation in (aten._to_copy.default, aten.copy_.default):
        crosses = bool(on_host) if operation is aten.copy_.default else bool(on_gpu) != to_gpu
        if crosses and (_capturing() or not (kwargs.get("non_blocking") or any(args[2:]))):
            _wait("a copy between the host and the GPU")
    elif operation in INDEXING and isinstance(args[0], OnGpu):
        if any(not isinstance(index, OnGpu) or index.dtype == torch.bool for index in _tensors(args[1])):
            _wait("an index on the host, or a mask")
    elif on_gpu and any(tensor.ndim or (operation in INDEXING and tensor is args[0]) for tensor in on_host):
        raise RuntimeError(f"{operation}: expected all tensors to be on the same device")
    elif READS_VALUES & set(operation.tags):
        _wait(operation)


def _kernel_of(operation, args):
    """CUDA's softmax can widen its half-precision input, and the CPU's cannot."""
    if operation in (aten._softmax.default, aten._log_softmax.default) and args[2]:
        return lambda values, axis, _: operation(values.float(), axis, False)
    if operation in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default):
        return lambda *given: operation(*given[:3], given[0].dtype).to(given[3])
    return operation


def _dispatch(operation, args, kwargs):
    tensors, device = _tensors((args, kwargs)), kwargs.get("device")
    on_gpu, on_host = ([each for each in tensors if isinstance(each, OnGpu) == side] for side in (True, False))
    to_gpu = bool(on_gpu) if device is None else device.type == "cuda"
    if not (on_gpu or to_gpu):
        return operation(*args, **kwargs)
    _check_rules(operation, args, kwargs, on_gpu, on_host, to_gpu)
    host_args, host_kwargs = _on_host((args, kwargs if device is None else kwargs | {"device": CPU}))
    schema = operation._schema.arguments
    given = dict(zip((each.name for each in schema), host_args, strict=False)) | host_kwargs
    names = [each.name for each in schema if each.alias_info and each.alias_info.is_write]
    with torch._C._DisableAutocast():
        if is_free(operation):
            result = operation(*host_args, **host_kwargs)
        else:
            written = _tensors([given.get(name) for name in names])
            result = _launch(_kernel_of(operation, args), host_args, host_kwargs, written)
    if torch.Tag.inplace_view in operation.tags:
        _follow_shape(operation, args, kwargs)
    if names:  # it returns the very tensors that it wrote to
        originals = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        outputs = tuple(originals[name] for name in names[: len(operation._schema.returns)])
        return outputs if len(outputs) > 1 else outputs[0] if outputs else None
    return tree_map_only(torch.Tensor, OnGpu, result) if to_gpu else result


def _follow_shape(operation, args, kwargs):
    with torch.utils._mode_utils.no_dispatch():
        before = torch._C._meta_in_tls_dispatch_include()
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            operation(*args, **kwargs)
        finally:
            torch._C._set_meta_in_tls_dispatch_include(before)


def _attention(q, k, v, visible=None, **defaults):
    if visible is not None:
        return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ v
    if torch.is_autocast_enabled("cuda"):
        q, k, v = (part.to(torch.get_autocast_dtype("cuda")) for part in (q, k, v))
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)[0]


def _interpreted(run):
    """The interpreter cuts off digits where a GPU rounds to bf16, so it works on float32 copies."""

    def with_rounding(executor, *args, **kwargs):
        def widen(tensor):
            whole = tensor.new_empty(0).set_(tensor.untyped_storage()).float()
            return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        halves = [tensor for tensor in _tensors(args) if tensor.dtype == torch.bfloat16]
        copies = {id(tensor): widen(tensor) for tensor in halves}
        run(executor, *tree_map(lambda value: copies.get(id(value), value), args), **kwargs)
        for tensor in halves:
            tensor.data.copy_(copies[id(tensor)])

    def launch(executor, *args, **kwargs):
        assert all(isinstance(tensor, OnGpu) for tensor in _tensors(args)), "A kernel was given host memory."
        counts["triton"] += 1
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            _launch(partial(with_rounding, executor), _aliases(_on_host(args)), kwargs, [])

    return launch


@contextlib.contextmanager
def pretend_gpu():
    torch._C._set_only_lift_cpu_tensors(True)
    make_loader, join = DataLoader.__init__, dist.init_process_group
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))

    def without_pinning(loader, *args, **kwargs):
        make_loader(loader, *args, **kwargs | {"pin_memory": False})

    with (
        without_driver(),
        mock.patch.multiple(torch.cuda, CUDAGraph=Graph, is_current_stream_capturing=lambda: bool(_capturing())),
        mock.patch.object(torch.cuda, "device_count", returning(processes)),
        mock.patch.object(torch, "compile", lambda function, **options: function),
        mock.patch.object(torch, "inference_mode", torch.no_grad),  # it does not take a subclass's views
        mock.patch.object(F, "scaled_dot_product_attention", _attention),
        mock.patch.object(DataLoader, "__init__", without_pinning),
        mock.patch.object(GridExecutor, "__call__", _interpreted(GridExecutor.__call__)),
        mock.patch.object(
            dist, "init_process_group", lambda backend, timeout, device_id: join("gloo", timeout=timeout)
        ),
        mock.patch("icvit.compiler.has_triton", returning(True)),
        # Few large tiles, as the interpreter takes its time for each.
        mock.patch.multiple("icvit.models.fused_layers", TILE_VALUES=2**17, TILE_COLUMNS=512),
        _Factories(),
    ):
        yield
