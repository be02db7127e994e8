"""A step's forward and backward passes as one CUDA graph: a single launch in place of thousands."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

WARMUP_STEPS = 3  # compiling and the libraries' first calls must be over before anything is recorded


class Replayed:
    """Calls `work`, which gives `parameters` their gradients, and soon only repeats its kernels on new values.

    So its inputs must keep their shapes, and all else that changes between calls must change within tensors.
    """

    def __init__(self, work: Callable[[Any], dict[str, Tensor]], parameters: Sequence[Tensor]) -> None:
        self.work, self.parameters, self.calls = work, parameters, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self, inputs: Any) -> dict[str, Tensor]:
        self.calls += 1
        if self.calls <= WARMUP_STEPS:
            with self._on_own_stream():
                return self.work(inputs)
        if self.calls == WARMUP_STEPS + 1:
            self._record(inputs)
        for fixed, new in zip(tree_leaves(self.inputs), tree_leaves(inputs), strict=True):
            if isinstance(fixed, Tensor):
                fixed.copy_(new)
        self.graph.replay()
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient
        return {name: value.clone() for name, value in self.outputs.items()}  # the next replay overwrites them

    def _record(self, inputs: Any) -> None:
        self.inputs = tree_map_only(Tensor, torch.clone, inputs)
        # Thread-local, as the loader's thread goes on pinning memory meanwhile.
        with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
            self.outputs = self.work(self.inputs)
        self.gradients = [parameter.grad for parameter in self.parameters]

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream().wait_stream(self.stream)
