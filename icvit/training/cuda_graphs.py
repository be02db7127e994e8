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
CROWDED_SHARE = 0.4  # of the GPU's memory


class CaptureError(Exception):
    """The step could not be captured. None of it has run."""


class CapturedStep:
    """The kernels of `step` on the tensors of `inputs`. Capturing runs none of them.

    The graph is cut at each all-reduce, which stays outside it. NCCL needs all processes to capture a collective or
    none, and they meet their batches' shapes at different steps.
    """

    def __init__(self, step: Step, inputs: Packed, pool: Any) -> None:
        self.inputs = inputs
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.collectives: list[Callable[[], Any]] = []  # one after each graph but the last

        def begin() -> None:
            self.graphs.append(torch.cuda.CUDAGraph())
            # Thread-local, as the loader's thread goes on pinning memory meanwhile.
            self.graphs[-1].capture_begin(pool=pool, capture_error_mode="thread_local")

        def cut(collective: Callable[[], Any]) -> None:
            self.graphs[-1].capture_end()
            self.collectives.append(collective)
            begin()

        try:
            begin()
            with distributed.intercepted(cut):
                self.outputs = pack(step(inputs.unpack()), inputs.buffer.device)
            self.graphs[-1].capture_end()
        except Exception as error:
            with suppress(Exception):  # a spoiled capture raises as it ends
                self.graphs[-1].capture_end()
            raise CaptureError(error) from error

    def __call__(self, batch: Any) -> Scalars:
        self.inputs.fill(batch)
        self.graphs[0].replay()
        for collective, graph in zip(self.collectives, self.graphs[1:], strict=True):
            distributed.run_collective(collective)
            graph.replay()
        scalars: Scalars = self.outputs._replace(buffer=self.outputs.buffer.clone()).unpack()  # a replay overwrites it
        return scalars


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

    def find(self, batch: Any) -> CapturedStep | None:
        return self.captured.get(_shape(batch))

    def is_due(self, batch: Any) -> bool:
        """Whether to capture this batch's step. Not the first time: compiling and libraries' set-up come before."""
        shape, size = _shape(batch), lay_out(batch)[1]
        seen_before = shape in self.seen
        self.seen.add(shape)
        # A step that is not captured cannot use the graphs' memory. One that fills the GPU gains little from a graph.
        total = torch.cuda.get_device_properties(self.device).total_memory
        crowded = len(self.seen) > 1 and torch.cuda.max_memory_allocated(self.device) > CROWDED_SHARE * total
        if crowded or size > len(self.buffer):  # nor can a larger graph use the smaller ones' blocks
            self.release()
            self.buffer = torch.empty(max(size, len(self.buffer)), dtype=torch.uint8, device=self.device)
        return seen_before and not crowded and len(self.captured) < MAX_GRAPHS

    def capture(self, step: Step, batch: Any) -> CapturedStep:
        if not self.captured:
            torch.cuda.empty_cache()  # a graph cannot use the blocks that earlier steps have freed
            self.pool = torch.cuda.graph_pool_handle()
        inputs = Packed(lay_out(batch)[0], self.buffer)
        inputs.fill(batch)
        captured = self.captured[_shape(batch)] = CapturedStep(step, inputs, self.pool)
        return captured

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


def _shape(batch: Any) -> tuple[Any, ...]:
    """The sizes of its tensors, and its other values."""
    return tuple(tree_leaves(lay_out(batch)[0]))
