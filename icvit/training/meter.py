"""Means and rates over the steps between two rows of metrics."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from icvit import distributed


class Meter:
    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.restart()

    def restart(self) -> None:
        self.steps: list[dict[str, Tensor]] = []
        self.started, self.waited = time.perf_counter(), 0.0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Counts its block as time spent waiting for data."""
        started = time.perf_counter()
        yield
        self.waited += time.perf_counter() - started

    def add(self, scalars: dict[str, Tensor]) -> None:
        self.steps.append(scalars)  # they stay on the device until they are read

    def read(self) -> dict[str, float]:
        """Each scalar's mean over processes and over the steps where it was finite, and the speed."""
        names = list(self.steps[0])
        values = torch.stack([torch.stack([step[name] for step in self.steps]).double() for name in names])
        values = distributed.all_sum(values) / distributed.world_size()
        means = torch.where(values.isfinite(), values, torch.nan).nanmean(dim=1)
        row = {name: mean for name, mean in zip(names, means.tolist(), strict=True) if mean == mean}  # not NaN
        seconds = time.perf_counter() - self.started
        return row | {"images_per_s": len(self.steps) * self.batch_size / seconds, "data_wait": self.waited / seconds}
