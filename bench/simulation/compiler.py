"""Full-size steps on tensors without data. Inductor and Triton build their kernels for sm_90, and nothing runs."""

import contextlib
import copy
from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F
import triton
from functorch.compile import make_boxed_func
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.scheduler import Scheduler
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from triton.backends.compiler import GPUTarget

from bench.simulation.driver import GPU, H100, is_free, returning, without_driver

aten = torch.ops.aten
PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "_addmm_activation", "convolution", "_scaled_dot_product")
GATHERS = (aten.index_select.default, aten.index.Tensor, aten.gather.default)
OVERWRITES = (aten.copy_.default, aten.fill_.Scalar, aten.zero_.default)


def size_of(tensor):
    """In bytes. A broadcast axis is read once."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.element_size() * torch.Size(size if stride else min(size, 1) for size, stride in steps).numel()


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class Census(TorchDispatchMode):
    """Counts kernels, and the bytes of each one's inputs and outputs. Matrix products and attention count apart."""

    def __init__(self):
        super().__init__()
        self.counts, self.bytes_by_kernel, self.in_compiled_graph = Counter(), Counter(), False
        self.graphs = 0  # that Dynamo has compiled
        self.masked = 0  # the true values of any mask that is used as an index

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def add(self, name, size, product=False):
        self.counts["kernels"] += 1
        self.counts["product_bytes" if product else "other_bytes"] += size
        self.bytes_by_kernel[name] += size

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation._overloadpacket.__name__
        if "index" in name and isinstance(args[1], list | tuple) and getattr(args[1][0], "dtype", None) == torch.bool:
            self.counts["waits"] += 1  # for the size of the result
            places = args[1][0].new_empty(self.masked, dtype=torch.int64)
            args = (args[0], [places] * args[1][0].ndim, *args[2:])
        result = None if name == "_fused_adamw_" else operation(*args, **kwargs or {})  # it cannot run without data
        touched = tensors_in(args, kwargs, result)
        if is_free(operation) or not any(tensor.is_cuda for tensor in touched):
            return result
        if name.startswith("_scaled_dot_product"):
            self.counts["fused_attention"] += 1
        if name == "_addmm_activation":
            self.counts["flop"] += flop_registry[aten.addmm](*args[:3], out_val=result)
        elif operation._overloadpacket in flop_registry:
            self.counts["flop"] += flop_registry[operation._overloadpacket](*args, **kwargs or {}, out_val=result)
        if operation in GATHERS:
            touched[0] = result
        elif operation in OVERWRITES:
            touched.pop(0)
        elif name.startswith(("_foreach", "_fused")) and name.endswith("_"):  # they return nothing
            touched += args[0] + (args[2] + args[3] if name.startswith("_fused") else [])
        if name.startswith(PRODUCTS) or not self.in_compiled_graph:
            self.add(name, sum(map(size_of, touched)), name.startswith(PRODUCTS))
        return result

    def compile(self, graph, inputs):
        self.graphs += 1
        return compile_fx.compile_fx(graph, inputs, inner_compile=self._compile_pass)

    def _compile_pass(self, graph, inputs, **options):
        """Builds a forward or backward pass. Calling it counts the built kernels, and works out shapes eagerly."""
        plain, kernels, generate = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph)), [], Scheduler.codegen

        def note_kernels(scheduler):
            for node in scheduler.nodes:
                origins = sorted({_name(origin) for part in node.get_nodes() for origin in part.node.origins})
                is_product = node.is_extern() and any(origin.startswith(PRODUCTS) for origin in origins)
                if not is_product and (size := node.get_read_write_buffers_sizes()):
                    kernels.append((f"compiled {' '.join(origins)}", size))
            return generate(scheduler)

        def run(*arguments):
            for kernel in kernels:
                self.add(*kernel)
            with mock.patch.object(self, "in_compiled_graph", True):
                return plain.forward(*arguments)

        with mock.patch.object(Scheduler, "codegen", note_kernels):
            compiled = compile_fx.compile_fx_inner(graph, inputs, **options)
        compiled.current_callable = make_boxed_func(run)
        return compiled

    def launch(self, build):
        """In place of Triton's `JITFunction.run`."""

        def run(kernel, *arguments, grid, warmup, **keywords):
            stand_ins = [triton.MockTensor(x.dtype) if isinstance(x, torch.Tensor) else x for x in arguments]
            build(kernel, *stand_ins, grid=grid, warmup=True, **keywords)
            self.add(kernel.__name__, sum(map(size_of, tensors_in(arguments))))

        return run


def _name(origin):
    return getattr(origin.target, "__name__", origin.name).split(".")[0]


def _attention(q, k, v, **unused):
    """Without a device, torch would pick its unfused kernel."""
    if q.dtype == torch.float32:
        return aten._scaled_dot_product_efficient_attention(q, k, v, None, True)[0]
    return aten._scaled_dot_product_cudnn_attention(q, k, v, None, True)[0]


def _build_one_variant(tuner, *arguments, **keywords):
    if tuner.configs:
        tuner.configs = tuner.configs[:1]
        tuner._precompile_worker()


def on_gpu(tensor):
    """Within `compiling_for_h100`: a tensor of the same shape on the GPU."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=GPU)


def building_triton_kernels(census):
    """Within this block, launching a kernel only builds and counts it."""
    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0))
    return mock.patch.object(triton.JITFunction, "run", census.launch(triton.JITFunction.run))


@contextlib.contextmanager
def compiling_for_h100():
    """Yields a census, and the mode in which tensors have no data. Enter that mode first, then the census."""
    census, real_compile = Census(), torch.compile
    interface = {"current_device": returning(0), "get_device_properties": returning(H100)}
    with (
        without_driver(),
        mock.patch.multiple(CudaInterface, **{name: staticmethod(answer) for name, answer in interface.items()}),
        mock.patch("torch._subclasses.fake_tensor.init_gpu_context", returning(None)),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", returning(None)),
        mock.patch.object(FakeTensorMode, "avoid_device_init", True),
        mock.patch.object(F, "scaled_dot_product_attention", _attention),
        mock.patch.object(CachingAutotuner, "precompile", _build_one_variant),
        building_triton_kernels(census),
        mock.patch.object(
            torch, "compile", lambda work, **options: real_compile(work, backend=census.compile, **options)
        ),
        torch._inductor.config.patch(
            shape_padding=False,
            joint_graph_constant_folding=False,
            fx_graph_cache=False,
            compile_threads=1,
            use_static_cuda_launcher=False,
        ),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield census, FakeTensorMode(allow_non_fake_inputs=True)
