"""The CPU time that the profiler itself has spent in this process.

The account is shared, so a profile also leaves out the cost of profiles nested in it.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Each thread writes only its own entry, so there is no lock for a fork to inherit.
spent_s: dict[int, float] = {}


@contextmanager
def charged() -> Iterator[None]:
    """Charge what this thread does in the block, once even where such blocks nest."""
    thread = threading.get_ident()
    before_s, start = spent_s.get(thread, 0.0), time.thread_time()
    try:
        yield
    finally:
        spent_s[thread] = before_s + time.thread_time() - start


# Built in, so that a sample runs no Python for it and no thread can come between.
total_s: Callable[[], float] = functools.partial(sum, spent_s.values())
