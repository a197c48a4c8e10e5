"""Starting, ahead of the first run, what is slow to start."""

import contextlib
import functools
import threading

import pynvml


@functools.cache
def prepare_collectors() -> None:
    """Start NVML and leave it so. Where GPUs sleep, each start from nothing can take seconds."""

    def start() -> None:
        with contextlib.suppress(Exception):  # A run finds the same, and says why.
            pynvml.nvmlInit()

    thread = threading.Thread(target=start, name="llmprof-nvml", daemon=True)
    thread.start()
    thread.join(5.0)
