"""A thread that does something at intervals, and charges its CPU time to the profiler."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from llmprof_magic.capture import overhead


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    # A daemon, so that a hung driver call cannot keep the interpreter from exiting.
    thread = threading.Thread(target=target, name=f"llmprof-{name}", daemon=True)
    thread.start()
    return thread


def tick_until(stop: threading.Event, first_s: float, action: Callable[[], float]) -> None:
    """Call `action` after `first_s`, then after as many seconds as it last returned."""
    due = time.perf_counter() + first_s
    spent_s = time.thread_time()
    while not stop.wait(max(due - time.perf_counter(), 0)):
        interval_s = action()
        due += interval_s
        now = time.perf_counter()
        if due < now + interval_s / 2:  # After a delay, do not catch up in a burst.
            due = now + interval_s
        before_s, spent_s = spent_s, time.thread_time()
        overhead.charge(spent_s - before_s)
