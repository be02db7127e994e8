"""A whole step as a CUDA graph: a single launch in place of thousands."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from icvit import distributed
from icvit.buffers import Packed, lay_out, pack

Scalars = dict[str, Tensor]
Step = Callable[[Any], Scalars]

MAX_GRAPHS = 512  # batches of further shapes are not captured
CROWDED_SHARE, FULL_SHARE = 0.4, 0.6  # of the GPU's memory


class CaptureError(Exception):
    """The step could not be captured. None of it has run."""


class CapturedStep:
    """The kernels of `step` on the memory of `batch`. Capturing runs none of them.

    The graph is cut at each all-reduce, which stays outside it. NCCL needs all processes to capture a collective or
    none, and they meet their batches' shapes at different steps.
    """

    def __init__(self, step: Step, batch: Any, device: torch.device, pool: Any) -> None:
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.collectives: list[distributed.Collective] = []  # one after each graph but the last

        def begin() -> None:
            self.graphs.append(torch.cuda.CUDAGraph())
            # Thread-local, as the loader's thread goes on pinning memory meanwhile.
            self.graphs[-1].capture_begin(pool=pool, capture_error_mode="thread_local")

        def cut(collective: distributed.Collective) -> None:
            self.graphs[-1].capture_end()
            self.collectives.append(collective)
            begin()

        try:
            begin()
            with distributed.intercepted(cut), torch.compiler.set_stance("eager_on_recompile"):  # compiling would wait
                self.outputs = pack(step(batch), device)
            self.graphs[-1].capture_end()
        except Exception as error:
            _abandon(self.graphs[-1], device, pool)
            raise CaptureError(error) from error

    def __call__(self) -> Scalars:
        self.graphs[0].replay()
        for collective, graph in zip(self.collectives, self.graphs[1:], strict=True):
            distributed.run_collective(collective)
            graph.replay()
        scalars: Scalars = self.outputs._replace(buffer=self.outputs.buffer.clone()).unpack()  # a replay overwrites it
        return scalars


def _abandon(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    """End a capture that has failed. If CUDA has spoiled it, torch raises before it has told its other parts."""
    try:
        graph.capture_end()
    except RuntimeError:
        # The allocator would keep the step's memory, and never again reuse that of an uploaded batch.
        with suppress(RuntimeError):  # it knows already
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        with suppress(RuntimeError):  # the random generator refuses every draw until a capture has ended well
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=device)
            graph.capture_end()


class CudaGraphs:
    """A captured step for each shape of batch that comes twice. They share their memory, as one runs at a time.

    All that changes between two steps of one shape must change within tensors.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream()
        self.seen: set[tuple[Any, ...]] = set()
        self.captured: dict[tuple[Any, ...], CapturedStep] = {}
        self.buffer = torch.empty(0, dtype=torch.uint8, device=device)
        self.previous_end = torch.cuda.Event()
        self.capacity = torch.cuda.get_device_properties(device).total_memory

    def stage(self, batch: Any) -> Any:
        """A copy of the batch in the memory that the graphs read. The methods below are about this batch."""
        layout, size = lay_out(batch)
        if size > len(self.buffer):  # a larger step could not use the smaller graphs' blocks of memory either
            self.release()
            self.buffer = torch.empty(size, dtype=torch.uint8, device=self.device)
        staged = Packed(layout, self.buffer)
        staged.fill(batch)
        self.shape, self.batch = tuple(tree_leaves(layout)), staged.unpack()  # the tensors' sizes, and other values
        return self.batch

    def find(self) -> CapturedStep | None:
        return self.captured.get(self.shape)

    def is_due(self) -> bool:
        """Whether to capture its step. Not the first time: compiling and the libraries' set-up must come before."""
        seen_before = self.shape in self.seen
        self.seen.add(self.shape)
        # A step that is not captured cannot use the graphs' memory. One that fills the GPU gains little from a graph.
        if len(self.seen) > 1 and torch.cuda.max_memory_allocated(self.device) > CROWDED_SHARE * self.capacity:
            self.release()
            return False
        return seen_before and len(self.captured) < MAX_GRAPHS

    def capture(self, step: Step) -> CapturedStep:
        if not self.captured:
            torch.cuda.empty_cache()  # a graph cannot use the blocks that earlier steps have freed
            self.pool = torch.cuda.graph_pool_handle()
        self.captured[self.shape] = CapturedStep(step, self.batch, self.device, self.pool)
        return self.captured[self.shape]

    def make_room(self) -> None:
        """Before other work, which cannot use the graphs' memory. They are captured again when their batches come."""
        if torch.cuda.memory_reserved(self.device) > FULL_SHARE * self.capacity:
            self.release()

    def release(self) -> None:
        if self.captured:
            torch.cuda.synchronize()
            self.captured.clear()
            torch.cuda.empty_cache()

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        """Around each step, as the default stream cannot be captured."""
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)
        # One queued step keeps the GPU busy. More would hold their batches, and show as time spent waiting for data.
        self.previous_end.synchronize()
        self.previous_end.record()
