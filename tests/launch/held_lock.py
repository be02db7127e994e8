"""A script without a main guard, for torchrun. It loads batches while a lock that making them needs is held."""

import torch
from locked import LOCK, echo

from icvit import distributed
from icvit.data.loader import stream

print("started", flush=True)
cpu = torch.device("cpu")
with distributed.process_group(cpu), LOCK:
    print(list(stream(echo, range(3), 1, cpu)), flush=True)
