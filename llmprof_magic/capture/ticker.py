"""A thread that does something at intervals, and charges its CPU time to the profiler."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

from llmprof_magic.capture import overhead


class Latch:
    """An event that is never cleared. A timed wait costs a third less than on `threading.Event`."""

    def __init__(self) -> None:
        self._set = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        self._set = True
        with contextlib.suppress(RuntimeError):
            self._lock.release()

    def is_set(self) -> bool:
        return self._set

    def wait(self, timeout_s: float = -1) -> bool:
        if self._lock.acquire(True, timeout_s):
            self.set()  # For the next thread that waits.
        return self._set


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    # A daemon, so that a hung driver call cannot keep the interpreter from exiting.
    thread = threading.Thread(target=target, name=f"llmprof-{name}", daemon=True)
    thread.start()
    return thread


def tick_until(stop: Latch, first_s: float, action: Callable[[], float]) -> None:
    """Call `action` after `first_s`, then after as many seconds as it last returned."""
    clock, cpu_clock, accounts = time.perf_counter, time.thread_time, overhead.spent_s
    thread = threading.get_ident()
    earlier_s = accounts.get(thread, 0.0) - cpu_clock()
    wait_s, due = first_s, clock() + first_s
    while not stop.wait(wait_s):
        interval_s = action()
        due += interval_s
        wait_s = due - clock()
        if wait_s < interval_s / 2:  # After a delay, do not catch up in a burst.
            due += interval_s - wait_s
            wait_s = interval_s
        accounts[thread] = earlier_s + cpu_clock()
