"""The CPU time that the profiler itself has spent in this process.

The account is shared, so a profile also leaves out the cost of profiles nested in it.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Each thread writes only its own entry, so there is no lock for a fork to inherit.
_spent_s: dict[int, float] = {}


def charge(cpu_s: float) -> None:
    thread = threading.get_ident()
    _spent_s[thread] = _spent_s.get(thread, 0.0) + cpu_s


@contextmanager
def charged() -> Iterator[None]:
    """Charge what this thread does in the block, once even where such blocks nest."""
    thread = threading.get_ident()
    before_s, start = _spent_s.get(thread, 0.0), time.thread_time()
    try:
        yield
    finally:
        _spent_s[thread] = before_s + time.thread_time() - start


def total_s() -> float:
    return sum(list(_spent_s.values()))
