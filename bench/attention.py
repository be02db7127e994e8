"""Each attention kernel, forward and backward, on a ViT-S's shapes. `models/kernels.py` picks by these figures."""

import time

import torch

from bench.harness import DEVICE, ON_GPU, PRECISION, Result
from icvit import hardware
from icvit.errors import UserError
from icvit.models.kernels import MAX_SUMMED_KEYS, attend, use_kernel

LENGTHS = {"8 channels": 8, "32 px, patch 8": 17, "96 px": 37, "224 px": 197, "8 x 224 px, joint": 1569}
TOKENS, REPEATS = (100_000, 10) if ON_GPU else (3200, 1)


def milliseconds(function, length):
    shape, times = (3, TOKENS // length, 6, length, 64), []
    inputs = torch.randn(shape, device=DEVICE).to(hardware.DTYPES[PRECISION]).unbind()
    inputs = [tensor.requires_grad_() for tensor in inputs]
    for _ in range(6):
        started = time.perf_counter()
        for _ in range(REPEATS):
            gradients = torch.autograd.grad(function(*inputs), inputs, inputs[0])
        gradients[0][0, 0, 0, 0].item()
        times.append(time.perf_counter() - started)
    return 1000 * min(times) / REPEATS


def kernels(_folder):
    rows = {name: {} for name in LENGTHS}
    for kernel in ("auto", "products", "sums", "fused", "xformers"):
        try:
            use_kernel(kernel, DEVICE)
        except UserError:
            continue
        torch.compiler.reset()
        function = torch.compile(attend, dynamic=False) if ON_GPU or kernel == "sums" else attend
        for name, length in LENGTHS.items():
            if kernel != "sums" or length <= MAX_SUMMED_KEYS:
                rows[name][f"{kernel}_ms"] = milliseconds(function, length)
    use_kernel("auto", DEVICE)
    return Result(f"Attention over {TOKENS:,} tokens in 6 heads of 64", rows, "auto is the fastest")


BENCHMARKS = {"attention": kernels}
