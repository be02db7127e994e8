"""Python imports this on starting, so that every process of a command has the pretend GPU."""

import atexit
import contextlib
import os
import sys
import traceback

# Pools of workers and their servers stay on the host.
if os.environ.get("CUDA_VISIBLE_DEVICES") != "" and not any(
    name in word for word in sys.orig_argv for name in ("multiprocessing.", "loky")
):
    try:
        from bench.simulation.pretend_gpu import pretend_gpu

        patches = contextlib.ExitStack()
        patches.enter_context(pretend_gpu())
        atexit.register(patches.close)
    except Exception:  # Python would go on without it
        traceback.print_exc()
        os._exit(1)
