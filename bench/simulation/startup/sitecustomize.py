"""Python imports this on starting, so that every process of a command has the pretend GPU."""

import os
import sys

# Pools of workers and their servers stay on the host.
if os.environ.get("CUDA_VISIBLE_DEVICES") != "" and not any(
    name in word for word in sys.orig_argv for name in ("multiprocessing.", "loky")
):
    import atexit
    import contextlib

    from bench.simulation.pretend_gpu import pretend_gpu

    patches = contextlib.ExitStack()
    patches.enter_context(pretend_gpu())
    atexit.register(patches.close)
