"""Values that change over a run. Steps count from 0."""

import math


def cosine(start: float, end: float, step: int, steps: int) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * step / max(1, steps))) / 2


def ramp(start: float, end: float, step: int, steps: int) -> float:
    """Linear from `start` at the first step to `end` at the last of `steps`, then constant."""
    return end if step >= steps - 1 else start + (end - start) * step / (steps - 1)


def warmup_cosine(peak: float, end: float, step: int, warmup_steps: int, steps: int) -> float:
    if step < warmup_steps:
        return ramp(0, peak, step, warmup_steps)
    return cosine(peak, end, step - warmup_steps, steps - warmup_steps)
